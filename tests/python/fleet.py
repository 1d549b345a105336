"""Workers that can be killed and come back at their address, and ways to watch them."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from workers import BIN, TINY, http

import kvrelay

PORT = 7100
_hosts = (f"127.{1 + os.getpid() % 250}.{i // 250}.{1 + i % 250}" for i in itertools.count())


def new_host():
    """A loopback address of its own: no outgoing connection takes its ports while it is down."""
    return next(_hosts)


def eventually(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not come about"
        time.sleep(0.02)
    return result


def samples_at(url):
    families = text_string_to_metric_families(http(url + "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def metric(url, name, **labels):
    """The sum of the samples of kvrelay_<name> that have these labels. It must exist."""
    samples = [sample for sample in samples_at(url) if sample.name == f"kvrelay_{name}"]
    assert samples, f"no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Worker:
    def __init__(self, role, flags, host, env):
        self.host = host
        self.grpc = f"{host}:{PORT}"
        self.admin = f"http://{host}:9100"
        self.url = f"http://{host}:8100"
        self.command = [BIN / f"kvrelay-{role}", "--model", TINY, "--threads", "1"]
        self.command += ["--listen", self.grpc, "--http", f"{host}:8100", "--admin", f"{host}:9100"]
        self.command += [str(flag) for flag in flags]
        self.env = {**os.environ, **env}
        self.process = None
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=self.env
        )
        with self.process.stdout as output:
            assert " ready " in output.readline(), self.log()
        return self

    def send(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGKILL):
        """Returns its exit code."""
        self.send(number)
        return self.process.wait(60)

    @contextlib.contextmanager
    def frozen(self):
        self.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def probe(self, path):
        return http(self.admin + path)[0]

    def metric(self, name, **labels):
        return metric(self.admin, name, **labels)

    def is_idle(self):
        return self.metric("kv_pages", state="in_use") + self.metric("requests") == 0

    def count(self, kind):
        """Its descriptors ("fd") or its threads ("task")."""
        return len(list(Path(f"/proc/{self.process.pid}/{kind}").iterdir()))

    def memory_bytes(self, kind="RssAnon"):
        """By default without mapped files, whose pages the kernel takes back as it likes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{kind}:\s*(\d+) kB", status)[1])


class Fleet(contextlib.ExitStack):
    """Ends all that it has started."""

    def worker(self, role, *flags, host=None, env=None):
        """The worker has a state folder of its own, unless `env` names another."""
        env = {"XDG_STATE_HOME": self.enter_context(tempfile.TemporaryDirectory()), **(env or {})}
        worker = Worker(role, flags, host or new_host(), env)
        self.callback(lambda: worker.process and worker.stop())
        return worker.start()

    def prefill(self, *flags, **options):
        return self.worker("prefill", *flags, **options)

    def decode(self, *flags, prefill=(), **options):
        """With `prefill`, every prompt goes there."""
        if prefill:
            flags = ("--prefill", targets(prefill), "--remote-prefill-min", 0, *flags)
        return self.worker("decode", *flags, **options)

    def peers(self, count, *flags, state=None, **options):
        """Decode workers that share their sessions. Each keeps its own in a folder of `state`, or
        without that in memory."""
        hosts = [new_host() for _ in range(count)]
        flags = ("--peers", ",".join(f"{host}:{PORT}" for host in hosts), *flags)
        return [
            self.decode(
                *flags, "--state-dir", state / host if state else "off", host=host, **options
            )
            for host in hosts
        ]

    def client(self, *workers, **options):
        return self.enter_context(kvrelay.Client(targets(workers), **{"timeout": 120, **options}))


def targets(workers):
    return ",".join(worker.grpc for worker in workers)


def pages(count):
    """The flags for a pool of that many pages of the tiny model."""
    return "--kv-memory", f"{12 * count}KiB"


def occupy(client, **options):
    """A stream that runs until it is closed."""
    window = kvrelay.Window(1, 2)
    stream = client.stream([5], max_tokens=1 << 24, ignore_eos=True, window=window, **options)
    next(stream)
    return stream


def answer_of(pieces):
    """Each choice's tokens, text and finish reasons, from a reply or the pieces of a stream."""
    choices = {}
    for piece in [pieces] if isinstance(pieces, kvrelay.Completion) else pieces:
        for choice in piece.choices:
            tokens, text, ends = choices.get(choice.index, ([], "", []))
            ends = [*ends, choice.finish_reason] if choice.finish_reason else ends
            choices[choice.index] = (tokens + choice.token_ids, text + choice.text, ends)
    return choices
