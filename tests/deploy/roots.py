"""Root file systems in which to run commands, under bubblewrap. They need root to make."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import CACHE, need, only, run_tool

# How this machine reaches its package mirrors.
HOST_FILES = ["/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf"]
HOST_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
PASSED_ON = re.compile(r"CI|HF_HUB_\w+_TIMEOUT|\w+_proxy|(CMAKE_BUILD|CTEST)_PARALLEL_LEVEL")
HOUR = 3600

# Serves $model, by default the toy model of the .deb, and leaves its address in $target.
SERVE = """
kvrelay=${kvrelay:-kvrelay}
ready=$(mktemp -u)
mkfifo "$ready"
"$kvrelay" up "${model:-/usr/share/kvrelay/models/tiny}" \
  --listen 127.0.0.1:0 --http 127.0.0.1:0 >"$ready" &
exec 3<"$ready"
read -r _ _ target _ <&3
target=${target#*=}
"""
ASK = '"$kvrelay" generate --target "$target" "Once upon a time" --max-tokens 8 --json'


class Root:
    def __init__(self, folder):
        self.folder = folder

    def copy(self, folder):
        run_tool("cp", "-a", self.folder, folder / "root")
        return Root(folder / "root")

    def add(self, source, path):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        run_tool("cp", "-a", source, self.folder / path)

    def shell(self, script, *options, user=None):
        """`options` are bubblewrap's. The script's mounts and processes end with it."""
        line = ["bwrap", "--bind", self.folder, "/", "--proc", "/proc", "--dev", "/dev"]
        line += ["--ro-bind", "/sys", "/sys", "--ro-bind", HOST_AUTHORITIES, "/run/authorities"]
        for file in HOST_FILES:
            line += ["--ro-bind-try", file, file]
        line += ["--unshare-pid", "--die-with-parent", "--chdir", "/", *options]
        if user:
            uid, gid = user.split(":")
            line += ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        variables = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
        variables |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], "/run/authorities")
        variables |= {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}
        return run_tool(*line, "/bin/sh", "-ec", script, env=only(variables), timeout=HOUR)


def need_root():
    need("bwrap")
    if os.geteuid() != 0:
        pytest.skip("making a root file system needs root")


def bare_debian(folder):
    """Debian 12 from debootstrap, with no compiler, Python, gRPC or CUDA."""
    need_root()
    need("debootstrap")
    run_tool("debootstrap", "--variant=minbase", "bookworm", folder, timeout=HOUR)
    return Root(folder)


def oldest_supported(folder):
    """The libraries of RHEL 9, glibc 2.34 and GCC 11's runtime, with BusyBox and Python 3.10.

    It has no certificate authorities and no terminfo.
    """
    need_root()
    need("busybox")
    runtime, python = CACHE / "glibc-2.34", CACHE / "python-3.10"
    if not runtime.exists() or not python.exists():
        pytest.skip("glibc 2.34 is missing; tests/deploy/run installs it if it finds micromamba")
    for name in "usr/bin", "etc", "root", "tmp":
        (folder / name).mkdir(parents=True)
    (folder / "bin").symlink_to("usr/bin")
    root = Root(folder)

    sysroot = runtime / "x86_64-conda-linux-gnu/sysroot"
    root.add(sysroot / "lib64", "lib64")
    root.add(sysroot / "usr/bin/getconf", "usr/bin/getconf")
    for name in "libstdc++.so.6", "libgcc_s.so.1":
        shutil.copy(runtime / "lib" / name, folder / "lib64")
    shutil.copy(shutil.which("busybox"), folder / "usr/bin")
    for name in set(run_tool("busybox", "--list").split()) - {"busybox", "getconf"}:
        (folder / "usr/bin" / name).symlink_to("busybox")
    root.add(python, "opt/python")
    (folder / "usr/bin/python3").symlink_to(Path("/opt/python/bin/python3"))
    assert root.shell("getconf GNU_LIBC_VERSION") == "glibc 2.34\n"
    return root
