"""The harness notices a crash that the test's own assertions would miss."""

import signal

import pytest

from harness.processes import Process, run, take_crashes


@pytest.mark.parametrize(
    "line",
    [
        "==7==ERROR: AddressSanitizer: heap-use-after-free on address 0x602000000010",
        "==7==ERROR: LeakSanitizer: detected memory leaks",
        "WARNING: ThreadSanitizer: data race (pid=7)",
        "engine.cc:12:3: runtime error: signed integer overflow",
    ],
)
def test_a_sanitizers_report_is_a_crash_even_if_the_program_succeeds(line):
    assert run("sh", "-c", 'echo "$0" >&2', line).returncode == 0
    (crash,) = take_crashes()
    assert line in crash
    assert take_crashes() == []


def test_a_death_by_a_signal_is_a_crash_unless_the_test_sent_it():
    run("sh", "-c", "kill -KILL $$")
    (crash,) = take_crashes()
    assert "died of SIGKILL" in crash

    with Process("sleep", 600) as process:
        process.send(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert take_crashes() == []
