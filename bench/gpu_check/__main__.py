"""Checks and measures kvrelay on GPU 0, and on GPU 1 if there is one, and writes one report."""

import argparse
import sys
import tempfile
from pathlib import Path

from gpu_check import checkpoints, correctness, pairs, speed
from gpu_check.machine import Machine
from gpu_check.report import Report, Step

PARTS: dict[str, list[Step]] = {
    "correctness": correctness.STEPS,
    "speed": speed.STEPS,
    "pairs": pairs.STEPS,
}


def main() -> int:
    steps = [step for part in PARTS.values() for step in part]
    names = [*PARTS, *(step.__name__ for step in steps)]
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="PART|STEP", help=f"any of {', '.join(names)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--scratch", type=Path, help="where to write 17 GB of random weights")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that it all runs")
    options = parser.parse_args()
    if unknown := set(options.only) - set(names):
        parser.error(f"{min(unknown)} is neither a part nor a step; use any of {', '.join(names)}")
    if options.only:
        wanted = [step for name in options.only for step in PARTS.get(name, [])]
        steps = [step for step in steps if step in wanted or step.__name__ in options.only]

    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as scratch,
        options.report.open("w") as file,
    ):
        sizes = checkpoints.TINY if options.tiny else checkpoints.REAL
        machine = Machine(Path(__file__).resolve().parents[1], Path(scratch), sizes)
        return 0 if Report(file).run_all(steps, machine) else 1


if __name__ == "__main__":
    sys.exit(main())
