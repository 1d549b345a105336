"""A pytest plug-in that fails a test whose process has crashed. pyproject.toml loads it."""

import os
import signal
from pathlib import Path

import pytest

from harness.processes import take_crashes, watched_processes

# A shell ignores SIGINT in a background job. The programs under test must not inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# For programs that are built with AddressSanitizer.
os.environ.setdefault(
    "LSAN_OPTIONS", f"suppressions='{Path(__file__).with_name('leaks.supp')}':print_suppressions=0"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Shows the end of each process's log beside a failure."""
    report = yield
    if report.failed:
        logs = [(repr(each), each.stderr[-3000:]) for each in watched_processes() if each.stderr]
        report.sections += logs[-8:]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Fails a test during which a process crashed, once its fixtures have ended theirs."""
    try:
        return (yield)
    finally:
        if crashes := take_crashes():
            pytest.fail("\n\n".join(crashes), pytrace=False)
