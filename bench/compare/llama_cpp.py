"""llama.cpp and its forks as peers, driven through their own benchmark programs."""

import re
from pathlib import Path

from .cases import Workload
from .engines import Figures
from .gguf_files import GGUF_TYPES, GgufFiles
from .system import BenchError, has_bf16_instructions, output, run, run_until, stamp, tail


class LlamaCpp:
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
        self._can_repack = "--run-time-repack" in usage
        options = ["-fa", "on", "-ngl", "0", *extra_flags]
        self._flags = ["-t", str(threads), "-tb", str(threads), *options]

        version = re.search(r"version: (.*)", output(run(self._bench, "--version", check=False)))
        self.description = (
            f"{version[1] if version else 'unknown version'}, {self._vector_instructions()}, "
            f"`{' '.join(options)}`"
        )
        self.build = stamp([self._bench, *folder.glob("*.so")], *self._flags)

    def variants(self, weights: str) -> list[str]:
        """Each is a GGUF type followed by flags. The KV cache is f16 unless they say otherwise."""
        variants = list(GGUF_TYPES[weights])
        if self._can_repack:
            # ik_llama.cpp's repacking serves several rows at once, and can slow a single one.
            variants += [f"{kind} -rtr" for kind in variants]
            # It also has attention kernels for bf16, on processors with those instructions.
            if has_bf16_instructions():
                variants += [f"{v} -ctk bf16 -ctv bf16" for v in variants if v.split()[0] != "F16"]
        return variants

    def prepare(self, weights: str) -> None:
        for kind in GGUF_TYPES[weights]:
            self.files.get(kind)

    def unload(self, variant: str) -> None:
        """Nothing stays loaded: every run is a new process."""

    def score(self, kind: str, reference: Path, window: int) -> tuple[float, float]:
        """Perplexity on the tokens in `reference`, and KL divergence from its probabilities."""
        pattern = r"(?s)Mean PPL\(Q\) +: +([\d.]+).*Mean +KLD: +(-?[\d.]+)"
        for _attempt in range(5):
            result = run(
                *(self._perplexity, "-m", self.files.get(kind), "-c", window, "-b", window),
                *("--kl-divergence-base", reference, "--kl-divergence", *self._flags),
                *(["-rtr"] if self._can_repack else []),
            )
            if found := re.search(pattern, output(result)):
                return float(found[1]), float(found[2])
        raise BenchError(f"{self._perplexity} ended without a result:\n{tail(output(result))}")

    def measure(self, workload: Workload, variant: str) -> Figures:
        kind, *flags = variant.split()
        # Where each sequence has a cache of its own, -pps computes one prompt and copies its KV,
        # which leaves the same decode to time. Elsewhere it would share the KV, and save reads.
        copies_prompt = workload.batch > 1 and self._has_cache_per_sequence
        context = -(-(workload.prompt + workload.generate) // 256) * 256
        prompt, steps, batch = workload.prompt, workload.generate, workload.batch
        # The columns: prompt, steps, batch, cache size, then seconds and tokens/s of each phase.
        row = [prompt, steps, batch, r"\d+", r"\S+", r"(\S+)", r"\S+", r"(\S+)"]
        found = run_until(
            "".join(rf"\| *{cell} *" for cell in row) + r"\|",
            *(self._bench, "-m", self.files.get(kind), "-c", batch * context),
            *("-npp", prompt, "-ntg", steps, "-npl", f"{batch},{batch}"),
            *(["-pps", "--no-kv-unified"] if copies_prompt else []),
            *flags,
            *self._flags,
        )
        return {"prefill_tokens_per_s": float(found[1]), "decode_tokens_per_s": float(found[2])}

    def _vector_instructions(self) -> str:
        # Not every fork's benchmark reports them. This program does, before it starts on its text.
        report = run_until(
            "system_info: .*",
            *(self._perplexity, "-m", self.files.get("F16"), "-c", 32, "-b", 32),
            *("-p", "a" * 20_000, *self._flags),
        )[0]
        for instructions in ("AVX512", "AVX2", "SVE", "NEON"):
            if re.search(rf"\b{instructions} = 1", report):
                return instructions
        raise BenchError(
            f"peer {self.name} reports neither AVX2 nor NEON, so beating it would mean nothing; "
            f"compile it on this machine with -DGGML_NATIVE=ON. It says: {report}"
        )
