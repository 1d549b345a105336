"""Running kvrelay-load, and reading its reports."""

import json

from harness.paths import BIN
from harness.processes import run

SHORT = ["--prompt-tokens", 16, "--output-tokens", 5, "--spread", 0, "--warm-up", 0]


def load_command(*arguments):
    """The command line. It gets a seed, so that a test sends the same words every time."""
    is_seeded = "--seed" in arguments or "compare" in arguments
    return [BIN / "kvrelay-load", *arguments, *([] if is_seeded else ["--seed", 0])]


def run_load(*arguments):
    return run(*load_command(*arguments))


def load_series(*arguments, exit_code=0):
    """Runs kvrelay-load, and returns the first series of its JSON report."""
    result = run_load(*arguments, "--json", "-")
    assert result.returncode == exit_code, result.stderr
    return json.loads(result.stdout)["series"][0]


def measure(*arguments, **options):
    """Runs kvrelay-load, and returns the first run of its JSON report."""
    return load_series(*arguments, **options)["runs"][0]
