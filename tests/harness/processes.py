"""Running programs, and noticing when one crashes.

Every program that a test starts goes through `Process`. After each test, hooks.py asks
`take_crashes` whether any of them printed a sanitizer's report or died of a signal that the test
did not send.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

# Far longer than anything takes, even under a sanitizer. Reaching it fails the test.
TIMEOUT_SECONDS = 120

# The start of a sanitizer's report, or the way `kvrelay up` reports a worker's crash.
_CRASH_REPORT = re.compile(
    r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: |was ended by signal (4|6|7|8|11)\b"
)

# The processes that are still open, and those that were closed since the last take_crashes().
_watched = []


def eventually(condition, seconds=TIMEOUT_SECONDS, period=0.01, what="the condition"):
    """Calls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(period)
    return result


def environment(changes=None):
    """This process's environment without kvrelay's settings, with `changes`. None unsets a name."""
    variables = {name: value for name, value in os.environ.items() if "KVRELAY_" not in name}
    variables["CUDA_VISIBLE_DEVICES"] = ""  # The tests expect the bits that the CPU computes.
    variables |= changes or {}
    return {name: str(value) for name, value in variables.items() if value is not None}


class _Capture:
    """A temporary file that takes one output stream. Unlike a pipe, it never blocks the writer."""

    def __init__(self):
        self.file = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._data = b""
        self._lock = threading.Lock()

    def text(self):
        with self._lock:
            if not self.file.closed:
                descriptor, start = self.file.fileno(), len(self._data)
                self._data += os.pread(descriptor, os.fstat(descriptor).st_size - start, start)
            return self._data.decode(errors="replace")

    def close(self):
        self.text()
        with self._lock:
            self.file.close()


class Process:
    """A running program, in a process group of its own. Leaving a `with` block ends it.

    It gets a temporary XDG_STATE_HOME unless `env` has one, so that no worker keeps its sessions in
    the user's own state folder.
    """

    def __init__(self, *command, stdin="", env=None, cwd=None, pass_fds=()):
        self.command = [os.fspath(w) if isinstance(w, bytes | Path) else str(w) for w in command]
        self._stdout, self._stderr = _Capture(), _Capture()
        self._state_home = tempfile.TemporaryDirectory()
        self._signals_sent = set()
        self._is_closed = False
        with tempfile.TemporaryFile() as source:
            source.write(stdin if isinstance(stdin, bytes) else stdin.encode())
            source.seek(0)
            self._popen = subprocess.Popen(
                self.command,
                stdin=source,
                stdout=self._stdout.file,
                stderr=self._stderr.file,
                env=environment({"XDG_STATE_HOME": self._state_home.name, **(env or {})}),
                cwd=cwd,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self.pid = self._popen.pid
        _watched.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __repr__(self):
        return f"<{' '.join(map(str, self.command))[:300]}>"

    @property
    def stdout(self):
        """What it has written to standard output so far."""
        return self._stdout.text()

    @property
    def stderr(self):
        return self._stderr.text()

    @property
    def returncode(self):
        """None while it runs, and minus the signal's number if a signal ended it."""
        return self._popen.poll()

    def await_output(self, text, seconds=TIMEOUT_SECONDS):
        """Waits until `text` is on standard output, and returns the output so far."""
        eventually(lambda: self.returncode is not None or text in self.stdout, seconds, 0.005)
        assert text in self.stdout, f"{self} exited with {self.returncode}:\n{self.stderr}"
        return self.stdout

    def expect_signal(self, number):
        """Declares that a death by this signal is intended, although `send` did not send it."""
        self._signals_sent.add(number)

    def send(self, number):
        if self.returncode is None:
            self.expect_signal(number)
            self._popen.send_signal(number)

    def send_to_group(self, number):
        """Signals its whole process group, as a terminal does on Ctrl-C."""
        if self.returncode is None:
            self.expect_signal(number)
            os.killpg(self.pid, number)

    def wait(self, seconds=TIMEOUT_SECONDS):
        """Waits until it exits, and returns its exit code."""
        eventually(lambda: self.returncode is not None, seconds, 0.002)
        return self.returncode

    def close(self):
        """Ends it if it still runs. Its output stays readable.

        SIGINT comes first, so that the program's shutdown and a sanitizer's leak check run too.
        """
        self.send(signal.SIGINT)
        self.send(signal.SIGCONT)
        with contextlib.suppress(AssertionError):
            self.wait(10)
        self.send_to_group(signal.SIGKILL)
        self._popen.wait()
        self._stdout.close()
        self._stderr.close()
        self._state_home.cleanup()
        self._is_closed = True

    def _crash(self):
        """A description of how it has crashed, or None."""
        code, log = self.returncode, self.stderr
        if report := _CRASH_REPORT.search(log):
            return f"{self} reported a crash:\n{log[max(0, report.start() - 500) :][:20_000]}"
        if code is not None and code < 0 and -code not in self._signals_sent:
            return f"{self} died of {signal.Signals(-code).name}:\n{log[-4000:]}"
        return None


def watched_processes():
    """The processes that are open, and those that the current test has closed."""
    return list(_watched)


def take_crashes():
    """Describes the crashes since the last call. A process is reported only once."""
    crashes = []
    for process in watched_processes():
        is_closed = process._is_closed
        if crash := process._crash():
            crashes.append(crash)
        if crash or is_closed:
            _watched.remove(process)
    return crashes


def run(*command, timeout=TIMEOUT_SECONDS, **options):
    """Runs a program to its end, and returns the finished Process."""
    with Process(*command, **options) as process:
        process.wait(timeout)
    return process


def output_of(*command, **options):
    """Runs a program that must succeed, and returns its standard output."""
    process = run(*command, **options)
    assert process.returncode == 0, f"{process}\n{process.stdout[-3000:]}\n{process.stderr[-3000:]}"
    return process.stdout
