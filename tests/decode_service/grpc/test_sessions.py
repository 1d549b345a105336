"""Sessions and interactions."""

import pytest

import kvrelay
from harness.calls import GREEDY, ids, user

QUESTION = user("What is a KV cache?")


@pytest.mark.sanitized
def test_a_turn_computes_only_its_own_tokens_and_answers_as_a_whole_chat_does(client, session):
    session.add_turn("Hi", "Hello!")
    first = "".join(piece.text for piece in session.stream(QUESTION, temperature=0))
    history = session.contents()
    assert [message["content"] for message in history.messages] == [
        "Hi",
        "Hello!",
        QUESTION[0]["content"],
        first,
    ]
    reply = session.generate(user("What is a fork?"), **GREEDY)
    assert reply.usage.cached_tokens == len(history.token_ids)
    assert reply.text == client.generate(history.messages + user("What is a fork?"), **GREEDY).text


def test_a_resent_prompt_keeps_what_it_has_in_common(session):
    session.append(ids(40))
    assert session.append([*ids(25), 5, 6], resend=True).cached_tokens == 25
    reply = session.generate([*ids(20), 7], resend=True, **GREEDY)
    assert session.contents().token_ids == [*ids(20), 7, *reply.token_ids]


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("edit", "kept", "positions"),
    [
        (lambda s: s.pop(), range(39), None),
        (lambda s: s.pop(0), range(40), None),
        (lambda s: s.truncate(0), [], None),
        (lambda s: s.truncate(7), range(7), None),
        (lambda s: s.clear(), [], None),
        (lambda s: s.remove(2, 38), [0, 1, 38, 39], None),
        (lambda s: s.remove(2, 38, positions="compact"), [0, 1, 38, 39], range(4)),
        (lambda s: s.gather([9, 30], offset=2), [0, 1, 9, 30], None),
        (lambda s: s.gather([9, 30], positions="compact"), [9, 30], range(2)),
        (lambda s: s.window(1, 2, 2), [0, 1, 36, 37, 38, 39], None),
        (lambda s: s.window(1, 2, 2, positions="compact"), [0, 1, 36, 37, 38, 39], range(34, 40)),
    ],
)
def test_an_edit_changes_a_fork_and_not_its_parent(session, edit, kept, positions):
    session.append(ids(40))
    fork = session.fork()
    assert edit(fork).tokens == len(kept)
    assert fork.contents().token_ids == [ids(40)[i] for i in kept]
    assert fork.contents().positions == list(positions or kept)
    assert session.contents().token_ids == ids(40)


def test_the_list_counts_shared_pages_once(client):
    parent = client.create_session("parent", ttl_seconds=500)
    parent.append(ids(64))
    fork = parent.fork("fork", length=32)
    assert (fork.info().ttl_seconds, fork.set_ttl(0).ttl_seconds) == (500, 0)
    listing = client.list_sessions()
    assert [(s.name, s.tokens, s.residence) for s in listing.sessions] == [
        ("parent", 64, "pool"),
        ("fork", 32, "pool"),
    ]
    assert (listing.totals.tokens, listing.totals.pages, listing.totals.shared_pages) == (96, 4, 2)
    assert client.find_session("fork").id == fork.id


def test_names_and_ids_are_checked(client):
    with client.create_session("ada") as session:
        with pytest.raises(kvrelay.AlreadyExistsError, match="ada"):
            client.create_session("ada")
        with pytest.raises(kvrelay.NotFoundError):
            client.find_session("")
        with pytest.raises(kvrelay.InvalidArgumentError, match="keep, compact"):
            session.remove(0, 0, positions="shift")
    with pytest.raises(kvrelay.NotFoundError, match=session.id):
        session.generate("A")
    with pytest.raises(kvrelay.InvalidArgumentError):
        client.session("")


def test_a_window_bounds_what_is_appended(session):
    session.append(ids(200), window=kvrelay.Window(sink=1, recent=2, frame_tokens=8))
    assert session.contents().token_ids == ids(8) + ids(200)[-16:]


@pytest.mark.sanitized
def test_an_answer_goes_on_from_each_injection(client, session):
    prompt = client.tokenize(QUESTION)
    with session.interact(prompt, temperature=0, max_tokens=30, logprobs=0) as answer:
        answer.inject(" né 🌊", at=answer.until("keys").end())
        assert answer.text.endswith("keys né 🌊")
        start = answer.text
        answer.inject(" and", at=answer.until(r"\S").end())  # characters, not bytes
        assert answer.text.startswith(start)
        assert answer.text[len(start) :].strip()[1:] == " and"
        kept = list(answer.token_ids)
        reply = answer.finish()
    rest = reply.token_ids[len(kept) :]
    expected = client.generate(prompt + kept, temperature=0, max_tokens=len(rest), logprobs=0)
    assert rest == expected.token_ids
    assert reply.choices[0].logprobs[-len(rest) :] == expected.choices[0].logprobs
    assert reply.text == client.detokenize(reply.token_ids, skip_special_tokens=True)
    assert session.contents().token_ids == prompt + reply.token_ids


def test_an_injection_follows_a_stop_string_or_a_token(client):
    with client.interact(QUESTION, temperature=0, max_tokens=20, stop=" and") as answer:
        before = "".join(piece.text for piece in answer)
        assert answer.until("never written") is None
        answer.inject(" only.")
        assert answer.text == before + " only."
        first = answer.token_ids[0]
        answer.inject([50, 51], at_token=1)
    assert answer.token_ids[:3] == [first, 50, 51]
    assert len(answer.token_ids) > 3


@pytest.mark.sanitized
def test_an_interaction_that_fails_or_is_dropped_leaves_its_session_as_it_was(session):
    session.append(ids(5))
    with pytest.raises(ZeroDivisionError), session.interact(ids(5), **GREEDY) as answer:
        list(answer)
        answer.inject(str(1 / 0))
    with pytest.raises(kvrelay.InvalidArgumentError), session.interact(ids(5), **GREEDY) as answer:
        answer.inject("x", at_token=500)
    list(session.interact(ids(5), **GREEDY))
    assert session.pop().tokens == 4
