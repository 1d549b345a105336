"""The programs that the platform wheel brings, in bin/ beside this file, and their entry points.

This is not a part of the package `kvrelay`, so that a command does not wait for gRPC and NumPy to
be imported.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

BIN = Path(__file__).resolve().parent / "bin"


def _become(name: str) -> NoReturn:
    # Python ignores these two signals, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(BIN / name, sys.argv)


def kvrelay() -> NoReturn:
    _become("kvrelay")


def kvrelay_prefill() -> NoReturn:
    _become("kvrelay-prefill")


def kvrelay_decode() -> NoReturn:
    _become("kvrelay-decode")


def kvrelay_load() -> NoReturn:
    _become("kvrelay-load")


def kvrelay_bench() -> NoReturn:
    _become("kvrelay-bench")
