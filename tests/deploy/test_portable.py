"""The packages of a release, installed and used in roots that have no compiler and no gRPC."""

import json
import os
import shutil
import ssl
import sys
import time
from pathlib import Path

import pytest
from hub import MODEL, TOKEN, serving_hub
from roots import ASK, HOUR, SERVE, oldest_supported
from support import need, run_tool

from harness.hub_models import SMOLLM2
from harness.paths import ROOT, TINY

PACKAGES = ROOT / "build/packages"
TOOLS = Path(sys.executable).parent
HUB_CACHE = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface") / "hub"

# Each leaves the command's path in $kvrelay.
UNPACK = """
mkdir "/root/my programs"
tar -xzf /packages/*.tar.gz -C "/root/my programs"
kvrelay=$(echo "/root/my programs"/*/bin/kvrelay)
"""
PIP = "install --quiet --no-cache-dir /packages/*manylinux*.whl"
PIP_IN_VENV = f"""
python3 -m venv /root/venv
/root/venv/bin/pip {PIP}
kvrelay=/root/venv/bin/kvrelay
"""
PIP_FOR_USER = f"""
python3 -m pip {PIP} --user
kvrelay=/root/.local/bin/kvrelay
"""
LAUNCH = """
import kvrelay
with kvrelay.launch("/tiny") as client:
    print(client.generate("Once upon a time", max_tokens=8).usage.remote_tokens)
"""


@pytest.fixture(scope="module")
def packages():
    """Built where the release workflow takes them from, so that it attaches what was tested."""
    run_tool(ROOT / "scripts/package", "deb", "portable", timeout=HOUR)
    [archive] = PACKAGES.glob("*-linux-x86_64.tar.gz")
    [wheel] = PACKAGES.glob("*manylinux*.whl")
    return {"archive": archive, "wheel": wheel}


@pytest.fixture(scope="module")
def unpacked(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    run_tool("tar", "-xf", packages["archive"], "-C", folder, "--strip-components=1")
    return folder


@pytest.fixture(scope="module")
def debian(bare, tmp_path_factory):
    root = bare.copy(tmp_path_factory.mktemp("python"))
    root.shell("apt-get update && apt-get install -y --no-install-recommends git python3-venv")
    assert not root.shell("command -v cc g++ || true; ldconfig -p | grep -E 'grpc|proto' || true")
    return root


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    return oldest_supported(tmp_path_factory.mktemp("oldest"))


class User:
    """Runs scripts in a root, with an empty home folder that lasts from one to the next."""

    def __init__(self, root, home):
        self.root, self.home = root, home
        self.mounts = ["--bind", home, "/root", "--ro-bind", TINY, "/tiny"]
        self.mounts += ["--ro-bind", PACKAGES, "/packages"]

    def install(self, script):
        path = self.root.shell(script + 'echo "$kvrelay"', *self.mounts).splitlines()[-1]
        self.mounts += ["--setenv", "kvrelay", path, "--setenv", "model", "/tiny"]

    def run(self, script, *options, offline=True):
        network = ["--unshare-net"] if offline else []
        return self.root.shell(script, *self.mounts, *network, *options)


@pytest.fixture
def user(request, packages, tmp_path):
    """In the root with glibc 2.34, unless the test's parameter names another."""
    (tmp_path / "home").mkdir()
    return User(request.getfixturevalue(getattr(request, "param", "oldest")), tmp_path / "home")


def text_from_the_pair(output):
    reply = json.loads(output)
    assert reply["usage"]["remote_tokens"] > 0
    return reply["choices"][0]["text"]


@pytest.mark.parametrize("user", ["debian", "oldest"], indirect=True)
@pytest.mark.parametrize("script", [UNPACK, PIP_IN_VENV], ids=["archive", "wheel"])
@pytest.mark.parametrize("model", ["/tiny", SMOLLM2], ids=["tiny", "real"])
def test_the_pair_answers_within_a_minute_of_starting_the_install(user, script, model):
    if model == SMOLLM2 and not (HUB_CACHE / f"models--{model.replace('/', '--')}").exists():
        pytest.skip(f"{model} is not in the cache; `kvrelay pull` puts it there")
    options = ["--ro-bind-try", HUB_CACHE, "/hub", "--setenv", "HF_HUB_CACHE", "/hub"]
    options += ["--setenv", "HF_HUB_OFFLINE", "1", "--setenv", "model", model]
    start = time.monotonic()
    user.install(script)
    installed = time.monotonic()
    assert text_from_the_pair(user.run(SERVE + ASK, *options))
    seconds = time.monotonic() - start
    print(f"installed after {installed - start:.1f} s, answered after {seconds:.1f} s")
    assert seconds < 60


def test_every_program_finds_all_its_symbols_in_glibc_2_34(user):
    user.install(UNPACK)
    for suffix in "", "-prefill", "-decode", "-load", "-bench":
        assert f"kvrelay{suffix} " in user.run(f'LD_BIND_NOW=1 "$kvrelay{suffix}" --help')


def test_links_of_any_name_lead_to_the_programs_and_those_to_their_siblings(user):
    user.install(UNPACK)
    links = 'ln -s "$kvrelay" /root/kv; ln -s "$kvrelay-decode" /root/worker; kvrelay=/root/kv'
    # A constraint makes the decode worker start kvrelay-grammar.
    script = f"{links}\n{SERVE}{ASK} --regex '[0-9]{{3}}'\ncat /proc/[0-9]*/comm 2>&- || true"
    reply, *names = user.run(script).splitlines()
    assert text_from_the_pair(reply).isdigit()
    assert {"kvrelay-prefill", "kvrelay-decode"} <= set(names)
    assert "--state-dir" in user.run("/root/worker --help")


def test_launch_finds_the_programs_of_a_user_install_that_is_not_on_the_path(user):
    user.install(PIP_FOR_USER)
    assert int(user.run(f"python3 -c '{LAUNCH}'")) > 0
    assert text_from_the_pair(user.run(f"{SERVE}{ASK} --regex '[0-9]{{3}}'")).isdigit()


@pytest.mark.parametrize(
    "installer",
    [
        "UV_TOOL_DIR=$home UV_TOOL_BIN_DIR=/root/bin uv tool install --system-certs",
        "PIPX_HOME=$home PIPX_BIN_DIR=/root/bin pipx install",
    ],
    ids=["uv", "pipx"],
)
@pytest.mark.parametrize("user", ["debian"], indirect=True)
def test_a_tool_installers_links_serve(user, installer):
    name = "pipx" if "pipx" in installer else "uv"
    user.install(f"""
      python3 -m venv /root/venv && /root/venv/bin/pip install --quiet {name}
      PATH=$PATH:/root/venv/bin home=/root/tools
      {installer} /packages/*manylinux*.whl
      kvrelay=/root/bin/kvrelay
    """)
    assert text_from_the_pair(user.run(f'test -L "$kvrelay"\n{SERVE}{ASK}'))
    assert "--state-dir" in user.run("/root/bin/kvrelay-decode --help")


@pytest.mark.parametrize("user", ["debian"], indirect=True)
def test_pip_builds_the_client_from_a_git_url_and_it_launches_the_archive(user):
    run_tool("git", "clone", "--quiet", "--bare", ROOT, user.home / "clone")
    user.install(f"""
      python3 -m venv /root/venv
      /root/venv/bin/pip install "git+file:///root/clone#subdirectory=client/python"
      test ! -e /root/venv/bin/kvrelay
      {UNPACK}""")
    assert int(user.run(f"PATH=${{kvrelay%/*}}:$PATH /root/venv/bin/python -c '{LAUNCH}'")) > 0


def test_the_deb_serves_and_completes(bare, packages, tmp_path):
    user = User(bare.copy(tmp_path), tmp_path / "root/root")
    user.install("""
      apt-get update
      apt-get install -y --no-install-recommends /packages/kvrelay_*.deb bash-completion
      kvrelay=kvrelay
    """)
    assert text_from_the_pair(user.run(SERVE + ASK))
    load = ". /usr/share/bash-completion/bash_completion; __load_completion kvrelay; complete -p"
    assert "'kvrelay --complete' kvrelay" in user.run(f"bash -c '{load}'")


def test_auditwheel_agrees_with_the_wheels_tag(packages):
    assert packages["wheel"].name.endswith("-py3-none-manylinux_2_34_x86_64.whl")
    report = " ".join(run_tool(TOOLS / "auditwheel", "show", packages["wheel"]).split())
    assert 'consistent with the following platform tag: "manylinux_2_34_x86_64"' in report


def test_the_archive_has_a_licence_for_all_that_it_bundles_and_the_completions(unpacked):
    docs = unpacked / "share/doc/kvrelay"
    table = (docs / "bundled-libraries.txt").read_text().partition("=VERSION\n")[2]
    packages = dict(line.split()[:2] for line in table.splitlines())
    assert set(packages) == {file.name for file in (unpacked / "lib").iterdir()}
    names = [*packages.values(), "boost", "cli11", "nlohmann-json", "common/LGPL-3"]
    if "cuda" in run_tool(unpacked / "bin/kvrelay", "--version"):
        names.append("cuda-runtime")
        assert "FlashInfer" in (docs / "copyright").read_text()
    for name in names:
        assert (docs / "licences" / name).stat().st_size > 0
    assert (unpacked / "share/bash-completion/completions/kvrelay").is_file()


@pytest.fixture(scope="module")
def https_hub(tmp_path_factory):
    """Its URL, and the file of the authority that vouches for it."""
    folder = tmp_path_factory.mktemp("hub")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    create = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=hub", "-keyout", key]
    run_tool(*create, "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving_hub(tls) as url:
        yield url, certificate


@pytest.mark.parametrize(
    ("bundle", "is_trusted"),
    [
        pytest.param("/etc/ssl/certs/ca-certificates.crt", True, id="Debian"),
        pytest.param("/etc/pki/tls/certs/ca-bundle.crt", True, id="RHEL"),
        pytest.param("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", True, id="Fedora"),
        pytest.param("/etc/ssl/ca-bundle.pem", True, id="SUSE"),
        pytest.param("/etc/ssl/elsewhere.pem", False, id="none"),
    ],
)
def test_a_download_trusts_the_distributions_authorities(user, https_hub, bundle, is_trusted):
    url, certificate = https_hub
    user.install(UNPACK)
    mounts = ["--tmpfs", "/etc/ssl", "--tmpfs", "/etc/pki", "--ro-bind", certificate, bundle]
    script = f"""
      unset SSL_CERT_FILE
      no_proxy=127.0.0.1 HF_ENDPOINT={url} HF_TOKEN={TOKEN} "$kvrelay" pull {MODEL} 2>&1 || true
    """
    last_line = user.run(script, *mounts, offline=False).splitlines()[-1]
    assert ("/snapshots/" if is_trusted else "certificate") in last_line


# Types "/help" out of order, with Ctrl-A to go back, and prints all that the terminal got.
TYPIST = r"""
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execve(sys.argv[1], sys.argv[1:], {**os.environ, "TERM": "xterm"})
screen = b""
for awaited, keys in (b"> ", b"elp\x01/h\r"), (b"/retry", b""):
    while awaited not in screen:
        screen += os.read(terminal, 4096)
    os.write(terminal, keys)
print(screen.decode())
"""


@pytest.mark.parametrize("has_terminfo", [True, False])
def test_chat_edits_lines_with_the_terminfo_of_rhel_or_with_none(user, has_terminfo):
    user.install(UNPACK)
    mounts = ["--tmpfs", "/usr/share"]
    if has_terminfo:
        entry = run_tool("infocmp", "xterm").splitlines()[0].split()[-1]  # the file that it read
        mounts += ["--ro-bind", entry, "/usr/share/terminfo/x/xterm"]
    script = f'{SERVE}timeout 60 python3 -c \'{TYPIST}\' "$kvrelay" chat --target "$target"'
    screen = user.run(script, *mounts)
    assert "/retry" in screen
    assert ("dumb terminal" in screen) != has_terminfo


@pytest.mark.parametrize(
    ("library", "command"),
    [("libnss_probe.so.2", "pull org/model"), ("libcuda.so.1", "doctor")],
    ids=["NSS", "driver"],
)
def test_a_library_of_the_machine_gets_the_machines_zlib(user, unpacked, library, command):
    """The stand-in for an NSS module or NVIDIA's driver reports which zlib it was bound to."""
    need("gcc")
    if "cuda" in library and "cuda" not in run_tool(unpacked / "bin/kvrelay", "--version"):
        pytest.skip("the packages were built without nvcc")
    folder = user.home
    zlib = 'const char* zlibVersion() { return "of the machine"; }'
    probe = """#include <stdio.h>
      const char* zlibVersion();
      __attribute__((constructor)) void Report() { fprintf(stderr, "zlib %s\\n", zlibVersion()); }
    """
    compile_c = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o"]
    run_tool(*compile_c, "libz.so.1", "-Wl,-soname,libz.so.1", stdin=zlib, cwd=folder)
    run_tool(*compile_c, library, "libz.so.1", stdin=probe, cwd=folder)
    (folder / "nsswitch.conf").write_text("passwd: probe files\n")

    user.install(UNPACK)
    # Without HOME, kvrelay asks NSS where the model cache is.
    script = f'unset HOME; LD_LIBRARY_PATH=/root HF_HUB_OFFLINE=1 "$kvrelay" {command} 2>&1 || true'
    config = ["--ro-bind", folder / "nsswitch.conf", "/etc/nsswitch.conf"]
    assert "zlib of the machine" in user.run(script, *(config if "nss" in library else []))


def test_the_wheel_loads_cublas_and_nccl_from_where_pip_puts_them(user):
    need("nvcc")
    user.install(PIP_IN_VENV)
    toolkit = Path(shutil.which("nvcc")).resolve().parents[1] / "lib64"
    if not (toolkit / "libcublas.so.13").exists() or not (toolkit / "libnccl.so.2").exists():
        pytest.skip(f"cuBLAS 13 and NCCL are not both in {toolkit}")
    nvidia = "/root/venv/lib/python3.10/site-packages/nvidia"
    mounts = ["--ro-bind", toolkit / "libnccl.so.2", f"{nvidia}/nccl/lib/libnccl.so.2"]
    for name in "libcublas.so.13", "libcublasLt.so.13":
        mounts += ["--ro-bind", toolkit / name, f"{nvidia}/cu13/lib/{name}"]
    for options, is_usable in ([], False), (mounts, True):
        versions = json.loads(user.run('"$kvrelay" doctor --json', *options))["versions"]
        assert versions["cublas"]["usable"] == versions["nccl"]["usable"] == is_usable
