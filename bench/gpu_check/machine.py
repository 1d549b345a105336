"""The archive's programs, and what this machine has beside them."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gpu_check.checkpoints import Checkpoints, Sizes


class Failure(Exception):
    """Ends a step as failed."""


class Skip(Exception):
    """Ends a step that this machine cannot run. The message says why."""


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def _nvidia_library_folders() -> list[Path]:
    """The folders of cuBLAS and NCCL, if they came with PyTorch."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations or [] if package else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


class Machine:
    def __init__(self, archive: Path, scratch: Path, sizes: Sizes) -> None:
        self.archive = archive
        self.scratch = scratch
        self.sizes = sizes
        self.checkpoints = Checkpoints(scratch, tokenizer=archive / "models/tiny")
        inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        libraries = [archive / "lib", *filter(None, inherited), *_nvidia_library_folders()]
        # The environment of the archive's programs, which leave nothing in the user's folders.
        self.env = os.environ | {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "KVRELAY_SOURCE_DIR": str(archive),
            "XDG_CACHE_HOME": str(scratch),
            "XDG_STATE_HOME": str(scratch),
        }

    def program(self, name: str) -> Path:
        return self.archive / "bin" / name

    def tool(self, name: str) -> str:
        """The path of one of the CUDA toolkit's programs. Without it, the step is skipped."""
        if path := shutil.which(name):
            return path
        raise Skip(f"{name} is not on the path")

    @functools.cached_property
    def num_gpus(self) -> int:
        devices = json.loads(self.run(self.program("kvrelay"), "doctor", "--json"))["devices"]
        return sum(name.startswith("cuda:") for name in devices)

    def run(self, *command: object, seconds: float = 120) -> str:
        """Runs one of the archive's programs, which must succeed. Returns its standard output."""
        return _output_of(command, self.env, seconds)

    def ask_pytorch(self, module: str, question: object, seconds: float = 180) -> Any:
        """Passes JSON to one of this package's PyTorch programs, and returns its answer.

        That is a process of its own, so that it gives the GPU's memory back.
        """
        for package in ("torch", "transformers"):
            if not importlib.util.find_spec(package):
                raise Skip(f"{sys.executable} has no {package}")
        path = self.scratch / "question.json"
        path.write_text(json.dumps(question))
        command = (sys.executable, "-m", f"gpu_check.{module}", path)
        return json.loads(_output_of(command, dict(os.environ), seconds))


def _output_of(command: tuple[object, ...], env: dict[str, str], seconds: float) -> str:
    words = [str(word) for word in command]
    name = Path(words[0]).name
    try:
        result = subprocess.run(
            words, env=env, timeout=seconds, capture_output=True, text=True, errors="replace"
        )
    except subprocess.TimeoutExpired as expiry:
        output = (expiry.stdout or b"").decode(errors="replace")
        raise Failure(f"{output[-8000:]}\n{name} did not end in {seconds} s") from None
    output = f"{result.stdout[-8000:]}{result.stderr[-3000:]}"
    expect(result.returncode == 0, f"{output}\n{name} exited with {result.returncode}")
    return result.stdout
