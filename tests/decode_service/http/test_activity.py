"""The states of workers and requests: over HTTP, and in `kvrelay info` and `kvrelay doctor`."""

import json
import re
import signal
from contextlib import closing

import pytest

from harness.calls import GREEDY, command, command_json, http, ids, occupy, open_http, post_json
from harness.processes import eventually
from harness.security import ADA, ADAS_OTHER, BOB


def get(worker, name, key=""):
    status, text = http(f"{worker.url}/v1/{name}", headers={"x-api-key": key})
    assert status == 200, text
    return json.loads(text)[name]


def problem_of(decode, other):
    [state] = [each for each in get(decode, "workers") if each["address"] == other.grpc]
    assert state["up"] == (not state["problem"])
    return state["problem"]


def test_a_draining_worker_is_down_and_still_serves_the_page(fleet):
    prefill = fleet.prefill("--drain-delay", 20)
    decode = fleet.decode("--drain-delay", 20, prefill=[prefill])
    with open_http(decode.url) as page:
        assert (page.status, page.headers.get_content_type()) == (200, "text/html")
        assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    assert http(decode.admin) == http(prefill.url) == (200, "ok\n")
    for worker in (prefill, decode):
        worker.send(signal.SIGTERM)
    eventually(lambda: [each["up"] for each in get(decode, "workers")] == [False, False])
    assert "shutting down" in problem_of(decode, prefill)
    status, text = http(decode.url)
    assert (status, text[:15]) == (503, "<!doctype html>")
    for worker in (prefill, decode):
        worker.stop()


@pytest.mark.sanitized
def test_a_request_is_listed_with_the_figures_of_its_reply(fleet):
    decode = fleet.decode(prefill=[fleet.prefill()])
    reply = post_json(decode.url + "/v1/completions", prompt=ids(40), **GREEDY)
    [listed] = get(decode, "requests")
    assert (listed["state"], listed["prompt_tokens"], listed["completion_tokens"]) == ("ok", 40, 12)
    for name in ("queue_ms", "prefill_ms", "transfer_ms", "remote_tokens"):
        assert listed[name] == pytest.approx(reply["kvrelay"][name])
    phases = listed["queue_ms"] + listed["prefill_ms"] + listed["transfer_ms"]
    assert phases == pytest.approx(listed["first_token_ms"])
    assert listed["first_token_ms"] < listed["total_ms"] < listed["age_ms"]
    assert [each["up"] for each in get(decode, "workers")] == [True, True]


@pytest.mark.sanitized
def test_only_the_newest_requests_are_kept_even_if_an_older_one_still_runs(fleet):
    decode = fleet.decode()
    client = fleet.client(decode)
    with closing(occupy(client)):
        for number in range(40):
            client.generate([5], max_tokens=1, request_id=str(number))
    decode.await_no_requests()
    listed = [(each["request_id"], each["completion_tokens"]) for each in get(decode, "requests")]
    assert listed == [(str(number), 1) for number in range(39, 7, -1)]


def test_a_request_that_finds_the_queue_full_is_listed_as_failed(fleet):
    decode = fleet.decode("--max-requests", 1)
    with closing(occupy(fleet.client(decode))):
        assert http(decode.url + "/v1/completions", {"prompt": "a"})[0] == 429
        refused, running = get(decode, "requests")
    assert (refused["state"], running["state"]) == ("failed", "running")
    assert "--max-requests" in refused["error"]


def test_requests_show_only_to_the_keys_of_their_owner(fleet, tmp_path):
    (tmp_path / "keys").write_text(f"{ADA} ada\n{ADAS_OTHER} ada\n{BOB} bob\n")
    decode = fleet.decode("--api-keys-file", tmp_path / "keys")
    fleet.client(decode, api_key=ADA).generate("a", max_tokens=1)
    assert [len(get(decode, "requests", key)) for key in (ADA, ADAS_OTHER, BOB)] == [1, 1, 0]
    assert [http(f"{decode.url}/v1/{name}")[0] for name in ("requests", "workers")] == [401, 401]
    refused = command(decode.grpc, "doctor")
    assert (refused.returncode, "needs an API key" in refused.stdout) == (1, True)
    assert command(decode.grpc, "doctor", "--api-key", BOB).returncode == 0


def test_a_worker_that_is_down_says_why(fleet):
    frozen, other = fleet.prefill(), fleet.prefill("--weights", "int8")
    decode = fleet.decode(prefill=[frozen, other])
    assert "--weights" in problem_of(decode, other)
    with frozen.frozen():
        eventually(lambda: problem_of(decode, frozen) == "it did not answer within 2 s")
    eventually(lambda: problem_of(decode, frozen) == "")


def test_a_name_without_an_address_is_down(fleet):
    name = "no..such:7101"  # The resolver refuses it without asking a server.
    result = command(fleet.decode("--prefill", name).grpc, "doctor")
    assert result.returncode == 1
    assert re.search(rf"{name} +no +prefill: this name has no address", result.stdout)


def test_info_has_a_line_for_each_peer_and_prefill_worker(fleet):
    prefill = fleet.prefill()
    first, second = fleet.peers(2, "--prefill", prefill.grpc)
    with closing(occupy(fleet.client(second))):
        workers = command_json(first.grpc, "info")["fleet"]["workers"]
        text = command(first.grpc, "info").stdout
    assert [(w["address"], w["role"], w["up"], w["load"]["running_requests"]) for w in workers] == [
        (first.grpc, "decode", True, 0),
        (prefill.grpc, "prefill", True, 0),
        (second.grpc, "decode", True, 1),
    ]
    assert re.search(rf"{second.grpc} +up +decode: 1 running, 0 waiting; \d+ of \d+ pages", text)


def test_doctor_checks_every_target_and_fails_if_a_worker_is_down(fleet):
    prefill = fleet.prefill("--kv-dtype", "f32")
    first, second = (fleet.decode(prefill=[prefill]) for _ in range(2))
    both = f"{first.grpc},{second.grpc}"
    found = command_json(both, "doctor")["workers"]
    assert {name: line["usable"] for name, line in found.items()} == dict.fromkeys(
        [first.grpc, second.grpc, prefill.grpc], True
    )
    assert "answers may differ" in found[prefill.grpc]["detail"]

    second.stop()
    prefill.stop()
    eventually(lambda: problem_of(first, prefill))
    result = command(both, "doctor")
    assert (result.returncode, "2 of 3" in result.stderr) == (1, True)
    verdicts = dict(re.findall(r"^  (127\S+) +(ok|no) ", result.stdout, re.MULTILINE))
    assert verdicts == {first.grpc: "ok", prefill.grpc: "no", second.grpc: "no"}
