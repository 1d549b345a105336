"""Worker processes, alone or as a fleet."""

import contextlib
import re
import shutil
import signal
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import kvrelay
from harness.addresses import ADMIN_PORT, GRPC_PORT, HTTP_PORT, new_host
from harness.calls import http
from harness.paths import BIN, DATA, TINY
from harness.processes import TIMEOUT_SECONDS, Process, eventually, run

# A real checkpoint may have to be downloaded and converted before a worker is ready.
START_TIMEOUT_SECONDS = 600


class Worker:
    """A worker at an address of its own, which can be stopped and started again.

    `role` is "decode", "prefill", or "up" for the pair that `kvrelay up` runs. `flags` come after
    the defaults and so override them. A test may edit `command` before the next start. The worker
    keeps one temporary state folder through all its starts, unless `env` names another.
    """

    def __init__(self, role, *flags, model=TINY, threads=1, host=None, env=None, program=None):
        self.role = role
        self.host = host or new_host()
        self.admin = f"http://{self.host}:{ADMIN_PORT}"
        self.grpc = self.url = self.process = None
        if role == "up":
            self.command = [program or BIN / "kvrelay", "up"]
        else:
            self.command = [program or BIN / f"kvrelay-{role}"]
        self.command += ["--model", model, *(["--threads", threads] if threads else [])]
        for flag, port in [("--listen", GRPC_PORT), ("--http", HTTP_PORT), ("--admin", ADMIN_PORT)]:
            self.command += [flag, f"{self.host}:{port}"]
        self.command += flags
        self._state_home = tempfile.TemporaryDirectory()
        self._env = {"XDG_STATE_HOME": self._state_home.name, **(env or {})}
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process:
            self.process.close()
        self._state_home.cleanup()

    def launch(self):
        """Starts the process, without waiting for it to be ready."""
        if self.process:
            self.process.close()
        self.process = Process(*self.command, env=self._env)
        self._processes.append(self.process)
        return self.process

    def start(self):
        """Starts the process, and takes `grpc` and `url` from its ready line."""
        try:
            line = self.launch().await_output("\n", START_TIMEOUT_SECONDS)
        except BaseException:
            self.process.close()
            raise
        name = "decode" if self.role == "up" else self.role
        ready = re.match(rf"kvrelay-{name} ready grpc=(\S+) http=(\S+)", line)
        assert ready, line
        self.grpc, self.url = ready[1], f"http://{ready[2]}"
        return self

    def send(self, number):
        self.process.send(number)

    def stop(self, number=signal.SIGKILL):
        """Sends a signal, waits for the process to end, and returns its exit code."""
        self.send(number)
        return self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)

    def log(self):
        """What it has logged since its first start."""
        return "".join(process.stderr for process in self._processes)

    def client(self, **options):
        return kvrelay.Client(self.grpc, **{"timeout": TIMEOUT_SECONDS, **options})

    def probe(self, path):
        """The HTTP status of a probe such as "/live"."""
        return http(self.admin + path)[0]

    def samples(self, prefix=""):
        """The samples of its metrics, as Prometheus's own parser reads them."""
        lines = http(self.admin + "/metrics")[1].splitlines(keepends=True)
        text = "".join(line for line in lines if line.startswith(prefix))
        return [each for family in text_string_to_metric_families(text) for each in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples of kvrelay_<name> that have these labels. It must exist."""
        full_name = f"kvrelay_{name}"
        samples = [sample for sample in self.samples(full_name) if sample.name == full_name]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def is_idle(self):
        """Whether it has no request and holds no page."""
        return self.metric("kv_pages", state="in_use") + self.metric("requests") == 0

    def await_no_requests(self):
        eventually(lambda: self.metric("requests") == 0)

    def num_descriptors(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def num_threads(self):
        return len(list(Path(f"/proc/{self.process.pid}/task").iterdir()))

    def memory_bytes(self, kind="RssAnon"):
        """A row of /proc/PID/status. The default leaves out mapped files, which come and go."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{kind}:\s*(\d+) kB", status)[1])


def started(role, *flags, **options):
    """A Worker that is ready, for use in a `with` block."""
    return Worker(role, *flags, **options).start()


@contextlib.contextmanager
def client_of(role, *flags, **options):
    """Starts a worker, and gives a client of it."""
    with started(role, *flags, **options) as worker, worker.client() as client:
        yield client


def run_worker(role, *flags, model=TINY, env=None, program=None):
    """Runs a worker that is expected to exit by itself, and returns the finished Process."""
    program = program or BIN / f"kvrelay-{role}"
    return run(program, "--model", model, "--listen", "127.0.0.1:0", *flags, env=env)


def targets(workers):
    """The gRPC addresses of workers or proxies, as a flag or a client takes them."""
    return ",".join(worker.grpc for worker in workers)


def pages(count):
    """The flags for a KV pool of that many pages of the tiny model."""
    return "--kv-memory", f"{12 * count}KiB"


def with_tokenizer(model, folder):
    """Copies a tiny checkpoint of tests/data/models to `folder`, so that a worker can serve it."""
    for part in (f"models/{model}", "tokenizers/sentencepiece"):
        shutil.copytree(DATA / part, folder, dirs_exist_ok=True)
    return folder


def remote(*prefill_workers):
    """The flags of a decode worker that sends every prompt to these prefill workers."""
    return "--prefill", targets(prefill_workers), "--remote-prefill-min", 0


class Fleet(contextlib.ExitStack):
    """Starts workers and clients, and ends them all when it is closed."""

    def worker(self, role, *flags, **options):
        return self.enter_context(started(role, *flags, **options))

    def prefill(self, *flags, **options):
        return self.worker("prefill", *flags, **options)

    def decode(self, *flags, prefill=(), **options):
        """With `prefill`, every prompt goes to those workers."""
        return self.worker("decode", *(remote(*prefill) if prefill else ()), *flags, **options)

    def peers(self, count, *flags, state=None, **options):
        """Decode workers that share their sessions.

        Each keeps its sessions in the folder `state / worker.host`, or in memory without `state`.
        """
        hosts = [new_host() for _ in range(count)]
        flags = ("--peers", ",".join(f"{host}:{GRPC_PORT}" for host in hosts), *flags)
        return [
            self.decode(
                *flags, "--state-dir", state / host if state else "off", host=host, **options
            )
            for host in hosts
        ]

    def client(self, *workers, **options):
        options = {"timeout": TIMEOUT_SECONDS, **options}
        return self.enter_context(kvrelay.Client(targets(workers), **options))
