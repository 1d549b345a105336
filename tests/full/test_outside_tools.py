"""grpcurl, which knows nothing of kvrelay but what reflection tells it."""

import json
import shutil

import pytest

from harness.processes import output_of
from harness.workers import started


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_can_list_check_and_generate():
    with started("up") as pair:

        def grpcurl(method, request=None):
            data = [] if request is None else ["-d", json.dumps(request)]
            return output_of("grpcurl", "-plaintext", *data, pair.grpc, method)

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
