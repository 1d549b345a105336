"""Checkpoints that are stored quantised, served by real processes."""

import shutil
import signal

import pytest

from harness.calls import GREEDY, ids, post_json, user
from harness.paths import ROOT
from harness.workers import remote, run_worker, started, with_tokenizer

GGUF = ROOT / "tests/data/gguf/llama/q8_0.gguf"


def test_a_gguf_file_alone_serves_a_chat_through_the_pair(tmp_path):
    model = shutil.copy(GGUF, tmp_path / "my model.GGUF")
    with (
        started("prefill", model=model) as prefill,
        started("decode", *remote(prefill), model=model) as split,
        started("decode", model=model) as alone,
    ):
        body = {"messages": user("the ferry " * 20), "temperature": 0, "max_tokens": 8}
        replies = [post_json(w.url + "/v1/chat/completions", **body) for w in (split, alone)]
        assert replies[0]["choices"] == replies[1]["choices"]
        with split.client() as client:
            assert client.generate(ids(40), **GREEDY).usage.remote_tokens == 39


def test_sessions_are_found_again_in_the_default_folder(tmp_path):
    with started("decode", model=GGUF, env={"XDG_STATE_HOME": str(tmp_path)}) as worker:
        with worker.client() as client:
            client.create_session("ada").append(ids(20))
        assert worker.stop(signal.SIGTERM) == 0
        worker.start()
        with worker.client() as client:
            assert client.find_session("ada").info().tokens == 20


@pytest.mark.parametrize("name", ["gptq_act_order", "mxfp4"])
def test_quantised_safetensors_give_the_same_answer_split_and_from_disk(tmp_path, name):
    model = with_tokenizer(f"../quantized/{name}", tmp_path / "model")
    prompt = [5 + i % 25 for i in range(40)]
    with (
        started("prefill", "--offload-dir", tmp_path / "offload", model=model) as prefill,
        started("decode", *remote(prefill), model=model) as split,
        started("decode", model=model) as alone,
        split.client() as first,
        alone.client() as second,
    ):
        replies = [client.generate(prompt, **GREEDY, logprobs=1) for client in (first, second)]
    assert replies[0].usage.remote_tokens == 39
    assert replies[0].choices[0].logprobs == replies[1].choices[0].logprobs


def test_a_truncated_file_ends_the_start_with_its_name(tmp_path):
    model = tmp_path / "cut.gguf"
    model.write_bytes(GGUF.read_bytes()[:-999])
    result = run_worker("decode", model=model)
    assert result.returncode == 1
    assert "cut.gguf: the file is truncated" in result.stderr
