"""One call for many prompts."""

import pickle

import pytest

import kvrelay
from harness.calls import GREEDY, ids, user
from harness.workers import new_host


def test_answers_come_in_the_order_of_their_prompts(client):
    prompts = ["Once upon", user("What is a page?"), *(ids(length) for length in range(40, 1, -2))]
    replies = client.generate_batch(iter(prompts), concurrency=7, **GREEDY)
    assert [reply.choices for reply in replies] == [
        client.generate(prompt, **GREEDY).choices for prompt in prompts
    ]
    assert client.generate_batch([]) == []


@pytest.mark.parametrize("bad", [[10**6], [2**40], float("nan"), "x\ud83d", user(5)], ids=ascii)
def test_a_bad_prompt_costs_no_other_answer(client, bad):
    with pytest.raises(
        kvrelay.BatchError, match="1 of 3 prompts failed; the first is prompt 1"
    ) as caught:
        client.generate_batch([[5], bad, [6]], concurrency=1, **GREEDY)
    first, error, last = pickle.loads(pickle.dumps(caught.value)).results
    assert isinstance(error, kvrelay.InvalidArgumentError)
    assert [first.choices, last.choices] == [client.generate([i], **GREEDY).choices for i in (5, 6)]


def test_without_a_worker_the_later_prompts_are_not_tried():
    with (
        kvrelay.Client(f"{new_host()}:7100") as client,
        pytest.raises(kvrelay.BatchError) as caught,
    ):
        client.generate_batch([[5]] * 50, concurrency=1)
    (error,) = set(caught.value.results)
    assert isinstance(error, kvrelay.UnavailableError)


def test_one_text_is_not_taken_for_a_batch_of_letters(client):
    with pytest.raises(TypeError, match="a list"):
        client.generate_batch("Once upon")
    with pytest.raises(kvrelay.InvalidArgumentError, match="concurrency"):
        client.generate_batch(["Once upon"], concurrency=0)


def test_a_batch_slows_down_to_the_room_that_the_worker_has(fleet):
    worker = fleet.decode("--max-requests", 4)
    replies = fleet.client(worker).generate_batch([[5]] * 100, max_tokens=50, ignore_eos=True)
    assert [len(reply.token_ids) for reply in replies] == [50] * 100
    assert worker.metric("requests_refused_total") > 0
