"""Metrics as Prometheus's own parser reads them, and logs."""

import json

import grpc
import pytest

from harness.calls import http, ids
from harness.paths import ROOT
from harness.processes import eventually
from harness.workers import remote, started
from kvrelay import _proto

TRACE = "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE}-b7ad6b7169203331-01"


def scrape(worker):
    return {
        " ".join([sample.name.removeprefix("kvrelay_"), *sample.labels.values()]): sample.value
        for sample in worker.samples()
    }


def complete(worker, prompt, headers=None):
    body = {"prompt": prompt, "max_tokens": 5, "n": 2, "ignore_eos": True}
    status, text = http(f"{worker.url}/v1/completions", body, headers)
    assert status == 200
    return json.loads(text)


def test_the_metrics_count_what_happened_and_are_all_documented():
    with started("prefill") as prefill, started("decode", *remote(prefill)) as decode:
        split = complete(decode, ids(100))["kvrelay"]
        eventually(lambda: prefill.metric("kv_bytes_sent_total"))  # once the call is over
        there = scrape(prefill)
        prefill.stop()
        complete(decode, ids(100, 200))
        here = scrape(decode)

    assert there["batch_tokens_sum"] == there["computed_tokens_total"] == 99
    assert there["kv_bytes_sent_total"] == split["kv_bytes_received"]
    expected = {
        "requests_ended_total ok": 2,
        "first_token_seconds_count": 2,
        "token_gap_seconds_count": 16,
        "token_gap_seconds_bucket +Inf": 16,
        "handoff_seconds_count": 2,
        "batch_sequences_bucket 1": 2,
        "batch_sequences_bucket 2": 10,
        "batch_tokens_sum": 1 + 100 + 16,
        "fallback_causes_total unreachable": 1,
        "fallback_causes_total other": 0,
        "kv_bytes_received_total": split["kv_bytes_received"],
        "queued_tokens": 0,
    }
    assert {name: here[name] for name in expected} == expected
    assert 0 < here["first_token_seconds_sum"] < here["request_seconds_sum"]

    manual = (ROOT / "docs/observability.md").read_text()
    for name in [*here, *there]:
        stem = name.split()[0].removesuffix("_bucket").removesuffix("_count").removesuffix("_sum")
        assert f"`{stem}" in manual


def test_the_gateways_gauges_come_with_their_flag_and_the_admin_port_has_no_api(served):
    assert not any(name.startswith("vllm:") for name in scrape(served))
    with started(
        "decode", "--gateway-metrics", "--kv-memory", "1MiB", "--admin", "127.0.0.1:0"
    ) as worker:
        worker.admin = "http://" + worker.log().split("are also on ")[1].split()[0]
        metrics = scrape(worker)
        assert [worker.probe(path) for path in ["/health", "/v1/models"]] == [200, 404]
    for name in ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]:
        assert metrics[f"vllm:{name}"] == 0
    assert metrics[f"vllm:cache_config_info 16 {metrics['kv_pages free']:.0f}"] == 1


@pytest.mark.parametrize("form", ["json", "text"])
def test_both_workers_log_one_request_id_and_its_trace_and_no_prompt(form):
    flags = ["--log-level", "debug", "--log-format", form]
    with (
        started("prefill", *flags) as prefill,
        started("decode", *flags, *remote(prefill)) as decode,
    ):
        complete(decode, "a secret", {"X-Request-Id": 'over "HTTP"', "traceparent": TRACEPARENT})
        complete(decode, "a secret", {"X-Request-Id": "bad", "traceparent": TRACEPARENT.upper()})
        request = _proto.message_class("GenerateRequest")(
            text="a secret", request_id="grpc", stopping={"max_tokens": 1}
        )
        with grpc.insecure_channel(decode.grpc) as channel:
            generate = channel.unary_unary("/kvrelay.v1.InferenceService/Generate")
            generate(request.SerializeToString(), metadata=[("traceparent", TRACEPARENT)])
    text = prefill.log() + decode.log()
    assert "secret" not in text
    if form == "text":
        assert text.count(f"request grpc, trace {TRACE}: ") == text.count("request bad: ") == 2
        return
    lines = [json.loads(line) for line in text.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    assert {
        (line["program"], line["request_id"], line.get("trace_id"))
        for line in lines
        if "request_id" in line
    } == {
        (f"kvrelay-{role}", name, trace)
        for role in ["prefill", "decode"]
        for name, trace in [('over "HTTP"', TRACE), ("bad", None), ("grpc", TRACE)]
    }
