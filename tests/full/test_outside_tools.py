"""grpcurl, which knows nothing of kvrelay but what reflection tells it, and the demo."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from programs import ROOT, SMOLLM2, pair, pull


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_can_list_check_and_generate():
    with pair(ROOT / "models/tiny") as target:

        def grpcurl(method, request=None):
            data = [] if request is None else ["-d", json.dumps(request)]
            command = ["grpcurl", "-plaintext", *data, target, method]
            return subprocess.check_output(command, text=True, timeout=60)

        assert "kvrelay.v1.InferenceService" in grpcurl("list")
        for service in ["", "kvrelay.v1.InferenceService"]:
            health = grpcurl("grpc.health.v1.Health/Check", {"service": service})
            assert json.loads(health) == {"status": "SERVING"}
        request = {"text": "A KV cache", "stopping": {"max_tokens": 3, "ignore_eos": True}}
        reply = json.loads(grpcurl("kvrelay.v1.InferenceService/Generate", request))
        assert reply["usage"]["completion_tokens"] == 3
        assert "FINISH_REASON_LENGTH" in grpcurl(
            "kvrelay.v1.InferenceService/GenerateStream", request
        )


def start_demo(**environment):
    return subprocess.Popen(
        [ROOT / "scripts/demo"],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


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


def test_the_demo_says_when_it_falls_back_to_the_bundled_model(tmp_path):
    demo = start_demo(HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    output = demo.communicate(timeout=3000)[0]
    assert demo.returncode == 0, output
    for expected in ["models/tiny", "queue", "prefill", "transfer", "first token", "shared"]:
        assert expected in output
    assert live_processes_of_session(demo.pid) == []


def test_ctrl_c_in_the_demo_leaves_no_process_behind():
    pull(SMOLLM2)
    demo = start_demo()
    assert any("What is a KV cache" in line for line in demo.stdout)
    assert any("kvrelay-decode" in name for name in live_processes_of_session(demo.pid))
    os.killpg(demo.pid, signal.SIGINT)
    demo.communicate(timeout=60)
    assert live_processes_of_session(demo.pid) == []
