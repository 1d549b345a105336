"""A stand-in for a container: build/bin under bubblewrap, on this machine's network.

As in the image, the program is process 1 of a user who is not root, has no variables but those
given, and can write only to its volumes.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess

import pytest
from support import need

from harness.paths import BIN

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
    trial = subprocess.run([*SANDBOX, "/bin/true"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"bubblewrap does not work here: {trial.stderr.strip()}")


class Container:
    """It listens on `address`, a loopback address, wherever `command` says 0.0.0.0.

    `mounts` are (folder, mount point, is read-only). Its output goes to `log`.out and `log`.err.
    """

    def __init__(self, command, *, address, variables, mounts, names, log):
        line = [*SANDBOX, "--ro-bind", BIN, "/usr/local/bin"]
        line += ["--ro-bind", names.folder, "/run/names"]
        for name in "hosts", "host.conf", "nsswitch.conf":
            line += ["--symlink", f"/run/names/{name}", f"/etc/{name}"]
        for folder, mount_point, is_read_only in mounts:
            line += ["--ro-bind" if is_read_only else "--bind", folder, mount_point]
        reader, writer = os.pipe()
        line += ["--remount-ro", "/", "--info-fd", str(writer)]
        line += [word.replace("0.0.0.0", address) for word in command]

        self.output, self.errors = log.with_suffix(".out"), log.with_suffix(".err")
        environment = {"PATH": "/usr/local/bin:/usr/bin", **variables}
        with self.output.open("w") as out, self.errors.open("w") as err:
            self.process = subprocess.Popen(
                line, env=environment, stdout=out, stderr=err, pass_fds=[writer]
            )
        os.close(writer)
        with os.fdopen(reader) as info:
            self._pid = json.load(info)["child-pid"]

    def send(self, number):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # it ends just before bwrap does
                os.kill(self._pid, number)

    def stop(self, grace_seconds):
        """Its exit status."""
        self.send(signal.SIGTERM)
        try:
            return self.process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self.send(signal.SIGKILL)
            return self.process.wait()
