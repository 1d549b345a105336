"""The figures taken so far for one model and thread count, kept in a file."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .cases import Case, Phase
from .engines import Engine, Figures
from .system import BenchError, replacing


@dataclass(frozen=True)
class Trial:
    """A peer's fastest variant in one phase, for one value of --weights."""

    peer: str
    build: str
    weights: str
    phase: Phase
    variant: str


@dataclass(frozen=True)
class PeerRate:
    tokens_per_s: float
    variant: str


@dataclass(frozen=True)
class Round:
    """One case on every engine, back to back. It is saved whole, so its ratio is of one moment."""

    case: str
    builds: dict[str, str]  # Of every engine, whether it ran or not.
    sitting: float  # When the run of scripts/bench that took it began.
    ours: Figures
    peers: dict[str, PeerRate]  # A peer that did not run is absent.


class Samples:
    """Leaves out what other builds measured. The file is rewritten after every addition."""

    def __init__(self, path: Path, engines: Sequence[Engine], resume: bool) -> None:
        self._path = path
        self._sitting = time.time()
        self._builds = {engine.name: engine.build for engine in engines}
        self._trials: list[Trial] = []
        self._rounds: list[Round] = []
        if resume and path.exists():
            self._load()

    def add_trial(self, peer: Engine, weights: str, phase: Phase, variant: str) -> None:
        self._trials.append(Trial(peer.name, peer.build, weights, phase, variant))
        self._save()

    def winners(self, peer: Engine, weights: str) -> dict[Phase, str]:
        key = (peer.name, peer.build, weights)
        return {t.phase: t.variant for t in self._trials if (t.peer, t.build, t.weights) == key}

    def add_round(self, case: Case, ours: Figures, peers: dict[str, PeerRate]) -> None:
        self._rounds.append(Round(case.name, self._builds, self._sitting, ours, peers))
        self._save()

    def rounds(self, case: Case) -> list[Round]:
        return [r for r in self._rounds if (r.case, r.builds) == (case.name, self._builds)]

    def _load(self) -> None:
        try:
            saved = json.loads(self._path.read_text())
            self._trials = [Trial(**fields) for fields in saved["trials"]]
            for fields in saved["rounds"]:
                peers = {name: PeerRate(**rate) for name, rate in fields.pop("peers").items()}
                self._rounds.append(Round(**fields, peers=peers))
        except (KeyError, TypeError, ValueError) as error:
            raise BenchError(
                f"{self._path} is not in this version's format; leave out --resume and --report"
            ) from error

    def _save(self) -> None:
        saved = {
            "trials": [asdict(trial) for trial in self._trials],
            "rounds": [asdict(each) for each in self._rounds],
        }
        with replacing(self._path) as partial:
            partial.write_text(json.dumps(saved, indent=1))
