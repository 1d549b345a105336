"""A stand-in for a container: build/bin under bubblewrap, on this machine's network.

As in the image, the program is process 1 of a user who is not root, has no variables but those
given, and can write only to its volumes.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import tempfile

import pytest
from support import need, only

from harness.paths import BIN
from harness.processes import Process, eventually, run

SANDBOX = shlex.split("""
  bwrap --unshare-user --uid 10001 --gid 10001 --cap-drop ALL --unshare-pid --as-pid-1
  --die-with-parent --proc /proc --dev /dev --ro-bind /usr /usr
  --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64
""")


class Names:
    """The DNS of some containers, as their /etc/hosts."""

    def __init__(self, folder):
        self.folder = folder / "names"
        self.folder.mkdir()
        (self.folder / "host.conf").write_text("multi on\n")
        (self.folder / "nsswitch.conf").write_text("hosts: files\n")
        self.publish([])

    def publish(self, records):
        draft = self.folder / "draft"
        draft.write_text("".join(f"{address} {name}\n" for name, address in records))
        draft.replace(self.folder / "hosts")


def need_sandbox():
    need("bwrap")
    trial = run(*SANDBOX, "/bin/true")
    if trial.returncode != 0:
        pytest.skip(f"bubblewrap does not work here: {trial.stderr.strip()}")


class Container:
    """It listens on `address`, a loopback address, wherever `command` says 0.0.0.0.

    `mounts` are (folder, mount point, is read-only).
    """

    def __init__(self, command, *, address, variables, mounts, names):
        line = [*SANDBOX, "--ro-bind", BIN, "/usr/local/bin"]
        line += ["--ro-bind", names.folder, "/run/names"]
        for name in "hosts", "host.conf", "nsswitch.conf":
            line += ["--symlink", f"/run/names/{name}", f"/etc/{name}"]
        for folder, mount_point, is_read_only in mounts:
            line += ["--ro-bind" if is_read_only else "--bind", folder, mount_point]
        with tempfile.TemporaryFile() as info:
            line += ["--remount-ro", "/", "--info-fd", info.fileno()]
            line += [word.replace("0.0.0.0", address) for word in command]
            env = only({"PATH": "/usr/local/bin:/usr/bin", **variables})
            line[0] = shutil.which(line[0])  # `env` has the container's PATH, and not ours.
            self.process = Process(*line, env=env, pass_fds=[info.fileno()])

            def written():
                return os.pread(info.fileno(), 4096, 0)

            eventually(lambda: b"}" in written() or self.process.returncode is not None)
            assert written(), self.process.stderr
            self._pid = json.loads(written())["child-pid"]

    def send(self, number):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):  # it ends just before bwrap does
                os.kill(self._pid, number)

    def stop(self, grace_seconds):
        """Its exit status."""
        self.send(signal.SIGTERM)
        with contextlib.suppress(AssertionError):
            self.process.wait(grace_seconds)
        self.send(signal.SIGKILL)
        status = self.process.wait()
        self.process.close()
        return status
