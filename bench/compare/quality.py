"""Measures the quality lost to quantisation, for every engine against one reference."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .gguf_files import GGUF_TYPES
from .llama_cpp import LlamaCpp
from .models import Model
from .system import run, say


@dataclass(frozen=True)
class Score:
    title: str
    weight_bytes: int
    perplexity: float
    kl_divergence: float


@dataclass(frozen=True)
class Quality:
    num_windows: int
    window_size: int
    num_scored_tokens: int
    scores: list[Score]  # the first is the reference: kvrelay computing in f32


def measure_quality(
    programs: Path, model: Model, peers: Sequence[LlamaCpp], text: Path, windows: int, threads: int
) -> Quality:
    """A peer's 16-bit files are scored too: a divergence near zero shows the same model."""
    model.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=model.cache) as folder:
        reference = Path(folder) / "reference"
        say("scoring kvrelay")
        result = run(
            *(programs / "kvrelay-quality", "--model", model.folder, "--threads", threads),
            *("--text", text, "--windows", windows),
            *(["--save-reference", reference] if peers else []),
        )
        ours = json.loads(result.stdout)
        scores = [Score(f"kvrelay {each.pop('weights')}", **each) for each in ours.pop("scores")]
        for peer in peers:
            for kind in itertools.chain(*GGUF_TYPES.values()):
                say(f"scoring {peer.name} {kind}")
                size = peer.files.weight_bytes(kind)
                figures = peer.score(kind, reference, ours["window_size"])
                scores.append(Score(f"{peer.name} {kind}", size, *figures))
    return Quality(**ours, scores=scores)
