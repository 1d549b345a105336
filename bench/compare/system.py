"""Running programs, writing files whole, and naming the machine."""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO


class BenchError(Exception):
    """A failure that its message explains to the user."""


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def started(
    command: Sequence[object], stderr: int | IO[str], variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Starts a program in a temporary folder, without environment variables that set flags."""
    prefixes = ("KVRELAY_", "LLAMA_ARG_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    environment.update(variables or {})
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            errors="replace",
            cwd=folder,
            env=environment,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def run(
    *command: object, check: bool = True, variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    with started(command, stderr=subprocess.PIPE, variables=variables) as process:
        stdout, stderr = process.communicate()
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    if check and result.returncode != 0:
        line = shlex.join(map(str, command))
        raise BenchError(f"{line} ended with {result.returncode}:\n{tail(output(result))}")
    return result


def run_until(pattern: str, *command: object) -> re.Match[str]:
    """Ends the program at its first line that matches."""
    seen = ""
    with started(command, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or []:
            if found := re.search(pattern, line):
                return found
            seen += line
    raise BenchError(f"{command[0]} ended without a result:\n{tail(seen)}")


def output(result: subprocess.CompletedProcess[str]) -> str:
    return f"{result.stdout}\n{result.stderr}"


def tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-10:])


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path for a new file or folder, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)


def stamp(files: Iterable[Path], *details: str) -> str:
    """A short id that changes when one of the files is rewritten, or a detail differs."""
    facts = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(files)]
    return hashlib.sha256(repr((facts, details)).encode()).hexdigest()[:12]


def has_bf16_instructions() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    kind = "virtual" if "hypervisor" in fields.get("flags", "") else "logical"
    return f"{name}, {len(os.sched_getaffinity(0))} {kind} cores"
