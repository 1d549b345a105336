"""The programs under test, each driven through its own benchmark command."""

import json
import re
from pathlib import Path
from typing import Protocol

from .cases import PEER_TYPES, Workload
from .models import Model, f16_gguf
from .system import BenchError, output, replacing, run, run_until, say, stamp, tail

# Holds prefill_tokens_per_s and decode_tokens_per_s; kvrelay adds the ceilings and its shares.
Figures = dict[str, float]


class Engine(Protocol):
    name: str
    build: str  # changes whenever earlier figures no longer apply
    description: str

    def measure(self, workload: Workload) -> Figures: ...


class Kvrelay:
    name = "kvrelay"

    def __init__(self, programs: Path, model: Model, threads: int) -> None:
        program = programs / "kvrelay-bench"
        self.build = stamp([program])
        self.description = run(program, "--version").stdout.strip()
        self._command = [program, "--model", model.folder, "--threads", threads, "--json"]

    def measure(self, workload: Workload) -> Figures:
        result = run(
            *self._command,
            *("--device", "cpu", "--kv-dtype", "f16", "--weights", workload.weights),
            *("--prompt", workload.prompt, "--generate", workload.generate),
            *("--batch", workload.batch, "--repeat", 1),
        )
        figures: Figures = json.loads(result.stdout)
        return figures


class GgufFiles:
    """The peers' model files, made on first use. All peers read the same ones."""

    def __init__(self, model: Model, quantizer_folder: Path) -> None:
        self._model = model
        self._quantizer = quantizer_folder / "llama-quantize"

    def get(self, weights: str) -> Path:
        source, kind = f16_gguf(self._model), PEER_TYPES[weights]
        if kind == "F16":
            return source
        if not self._quantizer.exists():
            raise BenchError(f"{self._quantizer} is missing; the first peer makes the {kind} file")
        path = self._model.cache / f"{kind}-{stamp([self._quantizer])}.gguf"
        if not path.exists():
            say(f"writing {path}")
            with replacing(path) as partial:
                run(self._quantizer, source, partial, kind)
        return path


class Peer:
    """A build of llama.cpp or of a fork. One without vector instructions is refused.

    llama.cpp prints from a thread that it does not wait for, so its last lines can be lost. Where
    possible it is given more work than is needed, and is ended once it has printed the answer.
    """

    def __init__(
        self, name: str, folder: Path, extra_flags: list[str], files: GgufFiles, threads: int
    ) -> None:
        self.name = name
        self.files = files
        self._bench = folder / "llama-batched-bench"
        self._perplexity = folder / "llama-perplexity"
        for program in (self._bench, self._perplexity):
            if not program.exists():
                raise BenchError(f"peer {name} has no {program}; build it, or name its bin folder")

        usage = output(run(self._bench, "--help", check=False))
        self._has_cache_per_sequence = "--kv-unified" in usage
        options = ["-fa", "on", "-ctk", "f16", "-ctv", "f16", "-ngl", "0"]
        options += extra_flags
        self._repack = ["-rtr"] if "--run-time-repack" in usage else []
        self._flags = ["-t", str(threads), "-tb", str(threads), *options]

        version = re.search(r"version: (.*)", output(run(self._bench, "--version", check=False)))
        self.description = (
            f"{version[1] if version else 'unknown version'}, {self._vector_instructions()}, "
            f"`{' '.join(options)}`{', and `-rtr`' if self._repack else ''}"
        )
        self.build = stamp([self._bench, *folder.glob("*.so")], *self._flags)

    def measure(self, workload: Workload) -> Figures:
        runs = [self._time(workload, self._repack)]
        # Repacking serves several rows at once, and can slow a single one: the better run counts.
        if self._repack and workload.weights != "auto" and workload.batch == 1:
            runs.append(self._time(workload, []))
        return {key: max(figures[key] for figures in runs) for key in runs[0]}

    def score(self, weights: str, reference: Path, window: int) -> tuple[float, float]:
        """Perplexity on the tokens in `reference`, and KL divergence from its probabilities."""
        pattern = r"(?s)Mean PPL\(Q\) +: +([\d.]+).*Mean +KLD: +(-?[\d.]+)"
        for _attempt in range(5):
            result = run(
                *(self._perplexity, "-m", self.files.get(weights), "-c", window, "-b", window),
                *(
                    "--kl-divergence-base",
                    reference,
                    "--kl-divergence",
                    *self._flags,
                    *self._repack,
                ),
            )
            if found := re.search(pattern, output(result)):
                return float(found[1]), float(found[2])
        raise BenchError(f"{self._perplexity} ended without a result:\n{tail(output(result))}")

    def _time(self, workload: Workload, flags: list[str]) -> Figures:
        # Where each sequence has a cache of its own, -pps computes one prompt and copies its KV,
        # which leaves the same decode to time. Elsewhere it would share the KV, and save reads.
        copies_prompt = workload.batch > 1 and self._has_cache_per_sequence
        context = -(-(workload.prompt + workload.generate) // 256) * 256
        prompt, steps, batch = workload.prompt, workload.generate, workload.batch
        # The columns: prompt, steps, batch, cache size, then seconds and tokens/s of each phase.
        row = [prompt, steps, batch, r"\d+", r"\S+", r"(\S+)", r"\S+", r"(\S+)"]
        found = run_until(
            "".join(rf"\| *{cell} *" for cell in row) + r"\|",
            *(self._bench, "-m", self.files.get(workload.weights), "-c", batch * context),
            *("-npp", prompt, "-ntg", steps, "-npl", f"{batch},{batch}"),
            *(["-pps", "--no-kv-unified"] if copies_prompt else []),
            *self._flags,
            *flags,
        )
        return {"prefill_tokens_per_s": float(found[1]), "decode_tokens_per_s": float(found[2])}

    def _vector_instructions(self) -> str:
        # Not every fork's benchmark reports them. This program does, before it starts on its text.
        report = run_until(
            "system_info: .*",
            *(self._perplexity, "-m", self.files.get("auto"), "-c", 32, "-b", 32),
            *("-p", "a" * 20_000, *self._flags),
        )[0]
        for instructions in ("AVX512", "AVX2", "SVE", "NEON"):
            if re.search(rf"\b{instructions} = 1", report):
                return instructions
        raise BenchError(
            f"peer {self.name} reports neither AVX2 nor NEON, so beating it would mean nothing; "
            f"compile it on this machine with -DGGML_NATIVE=ON. It says: {report}"
        )
