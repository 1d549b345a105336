"""Stored responses: their KV, their bounds, and their life across restarts and peers."""

import json
import re
import signal
import socket
from urllib.parse import urlsplit

import openai
import pytest

from harness.calls import http, ids, occupy, post_json, user
from harness.processes import eventually
from harness.responses import SHORT, events_of, responses_of
from harness.security import ADA, BOB
from harness.workers import pages

LONG = "A page holds the keys and values of some tokens. " * 12


def are_stored(responses, made):
    def is_stored(response):
        try:
            return responses.retrieve(response.id) == response
        except openai.NotFoundError:
            return False

    return [is_stored(response) for response in made]


def follow(responses, parent, text="And?", **fields):
    return responses.create(input=text, previous_response_id=parent.id, **SHORT | fields)


def cached(response):
    return response.usage.input_tokens_details.cached_tokens


def answer_of(response):
    return response.output_text, response.usage.input_tokens, response.usage.output_tokens


def assert_cannot_follow(responses, parent):
    with pytest.raises(openai.BadRequestError) as refusal:
        follow(responses, parent)
    error = refusal.value
    assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.sanitized
def test_ten_turns_compute_only_their_new_tokens_and_equal_stateless_ones(fleet, served):
    # No prompt here fills a page, so the prefix cache has nothing to offer.
    stored = responses_of(fleet.decode("--page-size", 512))
    stateless = responses_of(served)
    sampled = {**SHORT, "temperature": 1, "extra_body": {"seed": 7}}
    last, items = stored.create(input="Turn 0", **sampled), user("Turn 0")
    for turn in range(1, 10):
        items += [*last.output, *user(f"Turn {turn}")]
        parent, last = last, follow(stored, last, f"Turn {turn}", **sampled)
        assert answer_of(last) == answer_of(stateless.create(input=items, store=False, **sampled))
        assert cached(last) >= parent.usage.input_tokens


def test_instructions_are_not_carried_over(served):
    responses = responses_of(served)
    first = responses.create(input="Hi", instructions="Be brief", **SHORT)
    plain = responses.create(input=[*user("Hi"), *first.output, *user("And?")], **SHORT)
    assert answer_of(follow(responses, first)) == answer_of(plain)


def test_two_continuations_share_their_parents_pages_and_leave_it_unchanged(fleet):
    worker = fleet.decode()
    responses = responses_of(worker)
    parent = responses.create(input=LONG * 3, **SHORT)
    left, right = follow(responses, parent, "Left"), follow(responses, parent, "Right, then")
    num_shared = parent.usage.input_tokens // 16
    num_own = [-(-each.usage.total_tokens // 16) - num_shared for each in (parent, left, right)]
    assert sum(num_own) < num_shared
    eventually(lambda: num_shared < worker.metric("kv_idle_session_pages"))
    assert worker.metric("kv_pages", state="in_use") <= num_shared + sum(num_own)

    assert answer_of(follow(responses, parent, "Left")) == answer_of(left)
    assert responses.retrieve(parent.id) == parent
    responses.delete(parent.id)
    assert cached(follow(responses, right)) >= right.usage.input_tokens


def test_a_response_expires_and_frees_its_pages_and_files(fleet, tmp_path):
    worker = fleet.decode("--response-ttl", 0.2, "--state-dir", tmp_path)
    responses = responses_of(worker)
    response = responses.create(input="Hi", **SHORT)
    eventually(lambda: worker.is_idle() and not list(tmp_path.glob("*.session")))
    assert_cannot_follow(responses, response)
    assert worker.metric("stored_responses") == worker.metric("stored_response_bytes") == 0


@pytest.mark.parametrize("bound", [("--max-responses", 4), ("--response-memory", "45KiB")])
def test_a_tenant_sees_and_displaces_only_its_own_responses(fleet, tmp_path, bound):
    (tmp_path / "keys").write_text(f"{ADA} ada\n{BOB} bob")
    worker = fleet.decode("--api-keys-file", tmp_path / "keys", *bound)
    ada, bob = responses_of(worker, ADA), responses_of(worker, BOB)
    request = {**SHORT, "input": "Hi", "metadata": {"padding": "x" * 10_000}}
    adas = ada.create(**request)
    bobs = [bob.create(**request) for _ in range(6)]
    assert are_stored(bob, bobs) == [False] * 3 + [True] * 3
    assert_cannot_follow(bob, adas)
    with pytest.raises(openai.NotFoundError):
        bob.delete(adas.id)
    assert are_stored(bob, [adas]) + are_stored(ada, [adas]) == [False, True]


def test_responses_take_neither_the_places_nor_the_pages_of_sessions(fleet):
    worker = fleet.decode("--max-sessions", 1, "--max-responses", 2, *pages(40))
    responses, client = responses_of(worker), fleet.client(worker)
    first = responses.create(input="Hi", **SHORT)
    session = client.create_session()
    session.append(ids(16 * 16))
    # Each of these fits beside the session, but not beside the one before it as well.
    for number in range(3):
        last = responses.create(input=f"{number} {'~' * 16 * 15}", **SHORT)
        assert 12 * 16 < last.usage.total_tokens < 24 * 16
    (listed,) = client.list_sessions().sessions
    assert (listed.id, listed.pages) == (session.id, 16)
    assert are_stored(responses, [first, last]) == [False, True]
    assert worker.metric("sessions") == 1
    assert http(f"{worker.url}/v1/sessions/{last.id.removeprefix('resp_')}")[0] == 404
    assert http(f"{worker.url}/v1/responses/resp_{session.id}", method="DELETE")[0] == 404


def test_old_responses_leave_most_of_the_pool_to_the_prefix_cache(fleet):
    worker = fleet.decode(*pages(40))
    responses = responses_of(worker)
    made = [responses.create(input=f"{number} {'~' * 40}", **SHORT) for number in range(8)]
    eventually(lambda: 0 < worker.metric("kv_pages", state="in_use") <= 12)
    assert cached(follow(responses, made[0])) >= made[0].usage.input_tokens // 16 * 16


def test_a_worker_that_stores_nothing_says_so(fleet):
    responses = responses_of(fleet.decode("--max-responses", 0))
    response = responses.create(input="Hi", **SHORT)
    assert response.store is False
    assert_cannot_follow(responses, response)


def test_a_request_that_fails_or_is_cancelled_stores_nothing(fleet):
    worker = fleet.decode("--response-memory", "2KiB", "--max-batch", 1)
    responses = responses_of(worker)
    with pytest.raises(openai.BadRequestError, match="--response-memory"):
        responses.create(input=LONG * 4, **SHORT)

    # Here it is the answer that passes the limit.
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": LONG}}}
    request = {"model": "", "input": "Hi", "text": text}
    (_, error), (_, failed) = events_of(worker, request)[-2:]
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["response"]["error"] == {"code": "invalid_prompt", "message": error["message"]}
    with pytest.raises(openai.APIError, match="--response-memory"):
        list(responses.create(stream=True, **request))

    blocker, url = occupy(fleet.client(worker)), urlsplit(worker.url)
    body = json.dumps({"input": "Hi", **SHORT})
    head = f"POST /v1/responses HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(body)}"
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: worker.metric("requests") == 2)
    eventually(lambda: worker.metric("requests") == 1)
    blocker.close()
    eventually(worker.is_idle)
    assert worker.metric("stored_responses") == 0


def test_requests_with_one_seed_and_one_request_id_are_stored_apart(served):
    request = {**SHORT, "extra_body": {"seed": 1}, "extra_headers": {"X-Request-Id": "a"}}
    responses = responses_of(served)
    assert all(are_stored(responses, [responses.create(input=text, **request) for text in "abc"]))


def test_a_response_survives_a_crash_and_a_lower_bound_applies_after_it(fleet):
    worker = fleet.decode()
    responses = responses_of(worker)
    oldest, parent = (responses.create(input=text, **SHORT) for text in ("Hi", LONG))
    child = follow(responses, parent)
    worker.stop()
    worker.command += ["--max-responses", 2]
    responses = responses_of(worker.start())
    eventually(lambda: are_stored(responses, [oldest, parent, child]) == [False, True, True])
    assert answer_of(follow(responses, parent)) == answer_of(child)


def test_a_peer_continues_a_response_and_inherits_the_rest_in_a_drain(fleet):
    first, second = fleet.peers(2, "--max-sessions", 0)
    here, there = responses_of(first), responses_of(second)
    parent, other = (here.create(input=text, **SHORT) for text in (LONG, "Hi"))
    child = follow(there, parent)
    assert cached(child) >= parent.usage.input_tokens
    assert answer_of(follow(here, parent)) == answer_of(child)
    here.delete(child.id)
    assert_cannot_follow(there, child)

    assert first.stop(signal.SIGTERM) == 0
    assert all(are_stored(there, [parent, other]))
    # The last worker has nowhere to put its responses, and that is no error.
    assert second.stop(signal.SIGTERM) == 0
    assert "no new owner" not in second.log()


def test_a_stream_that_resumes_on_a_peer_leaves_one_copy(fleet):
    first, second = fleet.peers(2)
    body = {**SHORT, "input": "Hi", "resumable": True}
    received = [id for id, _ in events_of(first, body)[:5]]
    final = events_of(second, {**body, "resume": received})[-1][1]["response"]
    assert [worker.metric("stored_responses") for worker in (first, second)] == [0, 1]
    assert post_json(first.url + "/v1/responses", **SHORT, previous_response_id=final["id"])


def test_an_answer_that_follows_an_answer_stays_a_message_of_its_own(served):
    responses = responses_of(served)
    first = responses.create(input="Hi", **SHORT)
    second = responses.create(previous_response_id=first.id, **SHORT)
    answers = [{"role": "assistant", "content": each.output_text} for each in (first, second)]
    expected = post_json(served.url + "/tokenize", messages=[*user("Hi"), *answers, *user("And?")])
    assert follow(responses, second).usage.input_tokens == expected["count"]


def test_resuming_another_tenants_stream_does_not_claim_its_id(fleet, tmp_path):
    (tmp_path / "keys").write_text(f"{ADA} ada\n{BOB} bob")
    worker = fleet.decode("--api-keys-file", tmp_path / "keys")

    def stream(key, **fields):
        extra = {"resumable": True, **fields}
        raw = responses_of(worker, key).with_raw_response
        return raw.create(input="Hi", stream=True, extra_body=extra, **SHORT).http_response.read()

    adas = stream(ADA)
    bobs = stream(BOB, resume=[re.search(rb"id: (.*)", adas)[1].decode()])
    assert re.search(rb"resp_\w+", adas)[0] != re.search(rb"resp_\w+", bobs)[0]
