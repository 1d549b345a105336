"""A short run of the chaos test. tests/full/test_fleet.py has the long one."""

from harness.chaos import HARMS, Chaos


def test_whatever_goes_wrong_every_request_gets_its_undisturbed_answer(fleet, alone, tmp_path):
    counts = Chaos(fleet, alone, seed=1, state=tmp_path).run(600)
    assert counts["requests"] == 600
    events = [*HARMS, "kill", "cancel", "remote", "loaded", "overlapped"]
    assert all(counts[event] for event in events), counts
