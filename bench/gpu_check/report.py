"""Runs the steps, and writes what they find as Markdown."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from gpu_check.machine import Failure, Machine, Skip

# A step yields the lines of its section. Its docstring is the section's first sentence.
Step = Callable[[Machine], Iterator[str]]


class Report:
    """Each line goes to the file and the terminal at once, so a run that is cut short has it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def run_all(self, steps: Sequence[Step], machine: Machine) -> bool:
        """Runs every step, also after one has failed. Returns whether none failed."""
        self._write("# kvrelay on this GPU")
        outcomes = [self._run(step, machine) for step in steps]
        self._write("\n## Summary\n")
        for step, outcome in zip(steps, outcomes, strict=True):
            self._write(f"- {step.__name__}: {outcome}")
        return "FAILED" not in outcomes

    def _run(self, step: Step, machine: Machine) -> str:
        self._write(f"\n## {step.__name__}\n\n{step.__doc__}\n\n```")
        start, outcome = time.monotonic(), "passed"
        try:
            for line in step(machine):
                self._write(line.rstrip())
        except Skip as reason:
            outcome = f"skipped, as {reason}"
        except (Failure, OSError) as error:
            outcome = "FAILED"
            self._write(str(error))
        except Exception:
            outcome = "FAILED"
            self._write(traceback.format_exc())
        self._write(f"```\n\n{outcome} ({time.monotonic() - start:.0f} s)")
        return outcome

    def _write(self, text: str) -> None:
        print(text, flush=True)
        print(text, file=self._file, flush=True)
