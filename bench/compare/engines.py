"""The engines under test: kvrelay, and what is asked of a peer."""

import json
from pathlib import Path
from typing import Any, Protocol

from .cases import SHARED_GGUF, Workload
from .gguf_files import GgufFiles
from .models import Model
from .system import BenchError, run, stamp

# Holds prefill_tokens_per_s and decode_tokens_per_s; kvrelay adds the ceilings and its shares.
Figures = dict[str, Any]


class Engine(Protocol):
    name: str
    build: str  # changes whenever earlier figures no longer apply
    description: str


class Peer(Engine, Protocol):
    """Another engine. A variant is one way to run it: a file type and settings, named for users."""

    def variants(self, weights: str) -> list[str]:
        """Those to set against this value of kvrelay's --weights. Empty if the peer has none."""

    def prepare(self, weights: str) -> None:
        """Writes the model files of those variants, unless they are cached."""

    def measure(self, workload: Workload, variant: str) -> Figures:
        """May leave the variant loaded, but idle."""

    def unload(self, variant: str) -> None: ...


class Kvrelay:
    name = "kvrelay"

    def __init__(self, programs: Path, model: Model, threads: int, files: GgufFiles | None) -> None:
        program = programs / "kvrelay-bench"
        self.build = stamp([program])
        self.description = run(program, "--version").stdout.strip()
        self._command = [program, "--threads", threads, "--device", "cpu", "--json"]
        self._folder = model.folder
        self._files = files

    def measure(self, workload: Workload) -> Figures:
        model, weights = self._folder, workload.weights
        if weights == SHARED_GGUF:
            if self._files is None:
                raise BenchError(f"the GGUF cases need a --peer, which makes the {weights} file")
            model, weights = self._files.get(weights), "auto"
        result = run(
            *self._command,
            *("--model", model, "--weights", weights),
            *("--prompt", workload.prompt, "--generate", workload.generate),
            *("--batch", workload.batch, "--repeat", 1),
        )
        figures: Figures = json.loads(result.stdout)
        return figures
