"""scripts/demo, run as a new user runs it."""

import signal
from pathlib import Path

from harness.hub_models import SMOLLM2, pull
from harness.paths import ROOT
from harness.processes import Process, run

DEMO = ROOT / "scripts/demo"
# The demo builds the programs first.
DEMO_SECONDS = 3000


def live_processes_of_session(leader):
    names = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            name, fields = stat.read_text().rsplit(")", 1)
        except OSError:
            continue
        state, _, _, session = fields.split()[:4]
        if int(session) == leader and state != "Z":
            names.append(name)
    return names


def test_the_demo_finishes_on_smollm2():
    pull(SMOLLM2)
    demo = run(DEMO, timeout=DEMO_SECONDS)
    output = demo.stdout + demo.stderr
    assert demo.returncode == 0, output
    assert "models/tiny" not in output
    for expected in ["== One answer", "== Four forks", "[3] ", f"up {SMOLLM2}"]:
        assert expected in output
    assert live_processes_of_session(demo.pid) == []


def test_the_demo_says_when_it_falls_back_to_the_bundled_model(tmp_path):
    demo = run(DEMO, env={"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}, timeout=DEMO_SECONDS)
    output = demo.stdout + demo.stderr
    assert demo.returncode == 0, output
    for expected in ["models/tiny", "queue", "prefill", "transfer", "first token", "shared"]:
        assert expected in output
    assert live_processes_of_session(demo.pid) == []


def test_ctrl_c_in_the_demo_leaves_no_process_behind():
    pull(SMOLLM2)
    with Process(DEMO) as demo:
        demo.await_output("What is a KV cache", DEMO_SECONDS)
        assert any("kvrelay-decode" in name for name in live_processes_of_session(demo.pid))
        demo.send_to_group(signal.SIGINT)
        demo.wait()
    assert live_processes_of_session(demo.pid) == []
