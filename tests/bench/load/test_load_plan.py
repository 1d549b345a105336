"""kvrelay-load plan on real workers. planner_test.cc checks the simulation's figures."""

import json

import pytest

from harness.load import run_load

TRAFFIC = ["--prompt-tokens", 64, "--output-tokens", 8, "--requests", 100]


def test_it_leads_with_a_fleet_for_each_set_of_limits(fleet):
    decode, prefill = fleet.decode(), fleet.prefill()
    flags = [
        "--target",
        decode.grpc,
        "--prefill",
        prefill.grpc,
        "--rate",
        100_000,
        "--fleets",
        "2:3",
    ]
    result = run_load(
        "plan", *flags, *TRAFFIC, "--limits", "easy=5000:1000,0.001:0.001", "--json", "-"
    )
    assert result.returncode == 0, result.stderr
    first, second, server = result.stderr.splitlines()[:3]
    assert first.startswith("Prediction for 100000 requests a second within easy")
    assert "no number of these workers will do" in second
    assert "tiny on " in server
    assert prefill.metric("handoffs_total") > 0

    easy, impossible = json.loads(result.stdout)["advice"]
    assert easy["best"]["goodput"] >= 99_000
    assert impossible["best"] is None
    asked = easy["fleets"][-1]
    assert (asked["prefill_workers"], asked["decode_workers"]) == (2, 3)
    assert asked["kv_bits_per_s"] > 0


def test_a_run_leads_with_its_result_the_model_and_the_busiest_role(fleet):
    flags = ["--prompt-tokens", 4, "--output-tokens", 300, "--requests", 4, "--concurrency", 1]
    result = run_load(
        "--target", fleet.decode().grpc, *flags, "--label", "ours", "--limits", "60000:9000"
    )
    first, second = result.stdout.splitlines()[:2]
    assert first == "ours: 100% of the requests met 60000 ms, 9000 ms."
    assert "tiny on " in second
    assert "Decode was the busiest role" in second


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "plan needs the --rate"),
        (["--rate", 1, "--target", "http://127.0.0.1:1"], "over gRPC"),
        (["--rate", 1, "--fleets", "3"], "is not PREFILL_WORKERS:DECODE_WORKERS"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    result = run_load("plan", *flags)
    assert result.returncode == 2
    assert cause in result.stderr
