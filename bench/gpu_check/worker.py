"""A worker process on loopback, and the calls that the steps make to it."""

import json
import re
import select
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from typing import Any

from gpu_check.checkpoints import Shape
from gpu_check.machine import Failure, Machine

TIMEOUT_SECONDS = 120
# The logprobs of two runs of the same tokens differ, because their sums are cut differently.
ROUNDING_TOLERANCE = 0.05

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Worker:
    """Ready once it is made. Leaving a `with` block kills it, and adds its log to any failure."""

    def __init__(
        self,
        machine: Machine,
        role: str,
        shape: Shape,
        *flags: object,
        device: str = "cuda",
        env: dict[str, str] | None = None,
    ) -> None:
        self._machine = machine
        self._role = role
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        command: list[object] = [machine.program(f"kvrelay-{role}"), "--device", device, *flags]
        command += ["--model", machine.checkpoints.folder_of(shape)]
        command += ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        start = time.monotonic()
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=machine.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        assert self.process.stdout
        has_spoken = select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0]
        line = self.process.stdout.readline() if has_spoken else ""
        ready = re.search(r"ready grpc=(\S+) http=(\S+)", line)
        if not ready:
            self.kill()
            raise Failure(f"{self.log()}\nthe {role} worker did not start")
        self.start_seconds = time.monotonic() - start
        self.grpc, self._url = ready[1], f"http://{ready[2]}"

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.kill()
        with self._log:
            if isinstance(error, Failure | OSError):
                raise Failure(f"{error}\n\nThe {self._role} worker's log:\n{self.log()[-3000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def metric(self, name: str) -> float:
        """The sum of the samples of kvrelay_<name>."""
        samples = re.findall(rf"^kvrelay_{name}(?:{{.*}})? (\S+)$", self._call("/metrics"), re.M)
        return sum(map(float, samples))

    def complete(self, prompts: list[list[int]], **fields: object) -> Any:
        """The reply of /v1/completions."""
        body = {"prompt": prompts, "max_tokens": 1, "ignore_eos": True} | fields
        return json.loads(self._call("/v1/completions", json.dumps(body).encode()))

    def score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first, computed as a prompt."""
        reply = self.complete([tokens], max_tokens=0, echo=True, logprobs=0)
        return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])

    def generate(self, prompt: list[int], count: int, *flags: object) -> Any:
        """The reply of `kvrelay generate`, which unlike HTTP's has the ids of the new tokens."""
        command: list[object] = [self._machine.program("kvrelay"), "generate", "--json"]
        command += ["--target", self.grpc]
        command += ["--token-ids", ",".join(map(str, prompt)), "--max-tokens", count]
        command += ["--ignore-eos", "--logprobs", 0, "--seed", 1, *flags]
        return json.loads(self._machine.run(*command))

    def _call(self, path: str, body: bytes | None = None) -> str:
        request = urllib.request.Request(
            self._url + path, body, {"Content-Type": "application/json"}
        )
        try:
            with _opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
                return str(reply.read().decode())
        except urllib.error.HTTPError as error:
            raise Failure(f"{path} answered {error.code}: {error.read().decode()}") from None


def logprobs_of(choice: Any) -> list[float]:
    return [row["sampled"]["logprob"] for row in choice["logprobs"]]


def distance(logprobs: list[float], expected: list[float]) -> float:
    """The root mean square of the differences."""
    squares = [(a - b) ** 2 for a, b in zip(logprobs, expected, strict=True)]
    return float((sum(squares) / len(squares)) ** 0.5)
