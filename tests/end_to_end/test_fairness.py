"""One caller's load does not shut another out. The engine's fairness_test.cc counts the steps."""

import contextlib
import json
from http.client import HTTPConnection

import pytest

import kvrelay
from harness.addresses import HTTP_PORT
from harness.calls import GREEDY, ids, occupy
from harness.processes import eventually
from harness.workers import pages

GREEDY_KEY, MODEST_KEY, GRANTED_KEY = (name * 8 for name in ("greedy", "modest", "granted"))


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(f"{GREEDY_KEY}\n{MODEST_KEY}\n")
    return "--api-keys-file", tmp_path / "keys"


def send_many_prompts(fleet, decode, key=""):
    """Sends 1,024 prompts that outlast the test, and hangs up when it is over."""
    connection = fleet.enter_context(contextlib.closing(HTTPConnection(decode.host, HTTP_PORT)))
    prompts = [ids(20, first) for first in range(10, 74)] * 16
    body = {"prompt": prompts, "max_tokens": 1500, "ignore_eos": True, "temperature": 0}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    eventually(lambda: decode.metric("requests") > 512)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_key_is_served_while_another_fills_batch_pool_and_queue(
    fleet, keys, alone, tmp_path, is_remote
):
    (tmp_path / "workers").write_text("workers" * 8)
    flags = (*pages(200), "--worker-key-file", tmp_path / "workers")
    decode = fleet.decode(*keys, *flags, prefill=[fleet.prefill(*flags)] if is_remote else [])
    greedy = fleet.client(decode, api_key=GREEDY_KEY)
    send_many_prompts(fleet, decode, GREEDY_KEY)
    with contextlib.closing(occupy(greedy, n=128, priority=-1000)):
        modest = fleet.client(decode, api_key=MODEST_KEY, timeout=20)
        expected = alone.generate(ids(30), **GREEDY).token_ids
        assert modest.generate(ids(30), **GREEDY, priority=1000).token_ids == expected
        assert modest.create_session().generate(ids(30), **GREEDY).token_ids == expected
        assert decode.metric("requests") > 256
        assert decode.probe("/ready") == 200


def test_a_request_is_served_among_the_choices_and_prompts_of_larger_ones(fleet):
    decode = fleet.decode()
    client = fleet.client(decode, timeout=20)
    send_many_prompts(fleet, decode)
    with contextlib.closing(occupy(client, n=64)):
        assert client.generate(ids(30), **GREEDY).choices
        assert decode.metric("requests") > 256


def test_only_a_key_with_a_grant_goes_before_other_keys(fleet, keys):
    keys[1].write_text(f"{GREEDY_KEY}\n{MODEST_KEY}\n{GRANTED_KEY} priority=-1\n")
    decode = fleet.decode(*keys, "--max-batch", 1, "--max-queue-time", 0.5)
    modest = fleet.client(decode, api_key=MODEST_KEY)
    with contextlib.closing(occupy(fleet.client(decode, api_key=GREEDY_KEY), priority=-1000)):
        assert modest.generate(ids(5), **GREEDY).choices
        with (
            contextlib.closing(occupy(fleet.client(decode, api_key=GRANTED_KEY))),
            pytest.raises(kvrelay.ResourceExhaustedError, match="--max-queue-time"),
        ):
            modest.generate(ids(5), **GREEDY)


def test_a_keys_grant_holds_for_its_edits_exports_and_imports(fleet, keys, path):
    keys[1].write_text(f"{GREEDY_KEY} priority=-1\n{GRANTED_KEY} priority=-1\n")
    decode = fleet.decode(*keys, "--max-batch", 2, "--max-queue-time", 5)
    granted = fleet.client(decode, api_key=GRANTED_KEY, retry_timeout=0)
    session = granted.create_session()
    session.append(ids(40))
    with contextlib.closing(occupy(fleet.client(decode, api_key=GREEDY_KEY), n=8)):
        session.remove(3, 9)
        session.pop(4)
        session.save(path)
        assert granted.import_sessions(path)[0].info().tokens == 30
