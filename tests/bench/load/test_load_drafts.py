"""kvrelay-load and speculation. tests/full/test_load_realism.py measures a real model's share."""

import json
import shutil

import pytest

from harness.known_server import KnownServer
from harness.load import SHORT, measure, run_load
from harness.paths import TINY
from harness.workers import started

ONE_USER = ["--concurrency", 1, "--requests", 3, *SHORT, "--output-tokens", 200]


def answers(result):
    return [request["answers"] for request in result["requests"]]


@pytest.mark.parametrize("way", ["grpc", "url"])
def test_reports_show_the_share_of_drafts_that_the_worker_accepted(way, tmp_path):
    with started("decode") as worker:
        flags = ["--target", getattr(worker, way), *ONE_USER, "--temperature", 0]
        run_load(*flags, "--json", tmp_path / "report")
        num_accepted = worker.metric("accepted_draft_tokens_total")
    summary = json.loads((tmp_path / "report").read_text())["series"][0]["runs"][0]["summary"]
    assert summary["accepted_draft_tokens"] == num_accepted > 0
    assert summary["accepted_draft_share"] == pytest.approx(num_accepted / 600)
    [row] = [
        x for x in run_load("compare", tmp_path / "report").stdout.splitlines() if "drafts" in x
    ]
    assert row.endswith(f" {num_accepted / 6:.1f}%")


def test_a_server_that_does_not_count_its_drafts_has_no_share():
    with KnownServer().running() as server:
        summary = measure("--target", server.url, "--requests", 1, *SHORT)["summary"]
    assert (summary["accepted_draft_tokens"], summary["accepted_draft_share"]) == (None, None)


def test_made_up_prompts_are_sampled_whatever_the_models_own_settings(served, tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    settings = json.loads((model / "generation_config.json").read_text())
    settings |= {"do_sample": True, "top_k": 1, "top_p": 0.1, "min_p": 1, "repetition_penalty": 2}
    (model / "generation_config.json").write_text(json.dumps(settings))
    flags = [*ONE_USER, "--output-tokens", 40, "--seed", 77]
    sampled = answers(measure("--target", served.grpc, *flags))
    assert sampled != answers(measure("--target", served.grpc, *flags, "--temperature", 0))
    with started("decode", model=model) as worker:
        for target in worker.grpc, worker.url:
            assert answers(measure("--target", target, *flags)) == sampled


def test_own_prompts_are_greedy_and_have_only_openais_fields(tmp_path):
    (tmp_path / "prompts").write_text('"a"')
    with KnownServer().running() as server:
        measure("--target", server.url, "--prompts", tmp_path / "prompts", "--warm-up", 0)
    [body] = server.bodies
    assert body["temperature"] == 0
    assert not {"ignore_eos", "top_k", "min_p", "repetition_penalty"} & body.keys()
