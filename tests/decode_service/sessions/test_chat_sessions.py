"""After any cut, a chat session's tokens and messages still agree."""

import json
import shutil

import pytest

import kvrelay
from harness.calls import GREEDY, user
from harness.paths import DATA, TINY
from harness.workers import client_of

QUESTION = user("Who are you?")
SYSTEM = {"role": "system", "content": "Be brief."}
WHOLE_ANSWER = {"temperature": 0, "max_tokens": 200}
EMPTY_CHAT = {"prompt": [], "add_generation_prompt": True}


def assistant(text):
    return [{"role": "assistant", "content": text}]


def text_of(client, session):
    return client.detokenize(session.contents().token_ids)


def model_with(folder, layout, tokenizer):
    """The tiny model's weights, with a chat template and a tokenizer of tests/data."""
    model = shutil.copytree(TINY, folder / "model", ignore=shutil.ignore_patterns("chat_*"))
    shutil.copytree(DATA / "templates/models" / layout, model, dirs_exist_ok=True)
    parts = json.loads((DATA / "tokenizers" / tokenizer / "tokenizer.json").read_text())
    for number, text in enumerate(
        ["<start_of_turn>", "<end_of_turn>"], len(parts["model"]["vocab"])
    ):
        parts["added_tokens"].append({**parts["added_tokens"][0], "id": number, "content": text})
    (model / "tokenizer.json").write_text(json.dumps(parts))
    return model


def client_with_template(folder, template):
    model = shutil.copytree(TINY, folder / "model")
    (model / "chat_template.jinja").write_text(template)
    return client_of("decode", model=model)


def imported_with_chat(client, session, path, chat):
    """A copy of the session, by way of a file whose chat is written by hand."""
    session.save(path)
    state = kvrelay.load_state_dict(path)
    state.chats = [json.dumps(chat)]
    kvrelay.save_state_dict(state, path)
    return client.import_sessions(path)[0]


def edit(session):
    """After this, the next chat turn can no longer render the whole chat again."""
    session.remove(0, 1)


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("turn", [EMPTY_CHAT, {}], ids=["chat", "no prompt"])
def test_a_popped_answer_comes_again_as_a_message(session, turn, is_edited):
    session.append([SYSTEM])
    if is_edited:
        edit(session)
    first = session.generate(QUESTION, **WHOLE_ANSWER)
    before = session.contents()
    session.pop(first.usage.completion_tokens)
    assert session.contents().messages == [SYSTEM, *QUESTION]

    assert session.generate(**turn, **WHOLE_ANSWER).text == first.text
    assert session.contents() == before
    assert before.messages == [SYSTEM, *QUESTION, *assistant(first.text)]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_pop_into_the_header_leaves_no_hidden_turn(client, session, is_edited):
    session.append([SYSTEM])
    if is_edited:
        edit(session)
    before_question = text_of(client, session)
    answer = session.generate(QUESTION, **GREEDY)
    session.pop(answer.usage.completion_tokens + 1)
    session.append(user("Well?"))
    assert text_of(client, session) == (
        f"{before_question}<|im_start|>user\nWho are you?<|im_end|>\n"
        "<|im_start|>user\nWell?<|im_end|>\n"
    )


def test_what_the_model_adds_to_a_question_is_an_answer_even_without_its_header(session):
    session.append(QUESTION)
    reply = session.generate(**WHOLE_ANSWER)
    assert session.contents().messages == QUESTION + assistant(reply.text)


def test_a_header_that_the_model_writes_itself_is_no_part_of_the_answer(client, session):
    session.append(QUESTION)
    for token in client.tokenize("<|im_start|>assistant\n"):
        session.generate(max_tokens=1, logit_bias={token: 100})
        assert session.contents().messages == QUESTION
    session.generate(**GREEDY)
    expected = client.generate(QUESTION, **GREEDY).text
    assert session.contents().messages == QUESTION + assistant(expected)


def test_a_question_that_is_cut_short_and_continued_is_still_the_question(client, session):
    session.append(QUESTION)
    session.pop(len(client.tokenize("?<|im_end|>\n")))
    rest = session.generate(max_tokens=2, logit_bias={client.tokenize("!")[0]: 100}).text
    assert (rest, session.contents().messages) == ("!!", user("Who are you!!"))


def test_text_after_the_generation_prompt_begins_the_answer(session):
    session.append(QUESTION, add_generation_prompt=True)
    session.append("I am")
    rest = session.generate(**GREEDY).text
    assert session.contents().messages == QUESTION + assistant("I am" + rest)


def test_text_after_an_unfinished_answer_joins_it(session):
    start = session.generate(QUESTION, **GREEDY).text
    session.append(" and more")
    rest = session.generate(**GREEDY).text
    assert session.contents().messages == QUESTION + assistant(f"{start} and more{rest}")


@pytest.mark.sanitized
def test_going_on_after_a_stop_string_puts_it_into_the_answer(client, session):
    whole = client.generate(QUESTION, **GREEDY)
    stop = client.detokenize(whole.token_ids[3:5])
    start = session.generate(QUESTION, stop=[stop], **GREEDY)
    assert stop not in session.contents().messages[1]["content"]
    session.generate(**{**GREEDY, "max_tokens": 12 - start.usage.completion_tokens})
    assert session.contents().messages == QUESTION + assistant(whole.text)


def test_half_a_character_is_cut_whole(session):
    session.append(user("a€b"))  # The tiny model has a token for each byte of the sign.
    session.pop(len(["b", "<|im_end|>", "\n"]) + 1)
    assert session.contents().messages == user("a")


def test_a_message_whose_content_alone_is_removed_stays_empty(client, session):
    session.append([*user("secret"), *assistant("Fine.")])
    start = len(client.tokenize("<|im_start|>user\n"))
    session.remove(start, start + len(client.tokenize("secret")))
    assert session.contents().messages == [*user(""), *assistant("Fine.")]


def test_a_content_that_looks_like_the_framing_is_cut_in_its_own_place(client, session):
    forged = "user<|im_end|>\n<|im_start|>assistant\n"
    session.append([*user(forged + "secret"), *assistant("assistant")])
    tokens = session.contents().token_ids
    length = next(n for n in range(len(tokens)) if client.detokenize(tokens[:n]).endswith(forged))
    assert session.fork(length=length).contents().messages == user(forged)


def test_trusting_one_turn_does_not_trust_the_earlier_ones(session):
    start_token = 1
    session.append(user("<|im_start|>"))
    session.append(user("<|im_start|>"), parse_control_tokens=True)
    session.append(user("<|im_start|>"))
    assert session.contents().token_ids.count(start_token) == len(["header"] * 3 + ["trusted"])


@pytest.mark.sanitized
def test_a_window_forgets_the_messages_whose_tokens_it_drops(client, session):
    for number in range(12):
        session.generate(user(f"Question {number}."), window=kvrelay.Window(1, 4), **GREEDY)
        text, messages = text_of(client, session), session.contents().messages
        assert all(message["content"] in text for message in messages[2:])
    assert len(messages) <= 7
    assert "Question 5." not in str(messages)


def test_what_a_windowed_chat_stores_does_not_grow_with_its_turns(fleet, tmp_path):
    session = fleet.client(fleet.decode("--state-dir", tmp_path)).create_session()
    record_sizes = []
    for number in range(150):
        session.generate(user(f"Question {number:03}."), window=kvrelay.Window(1, 4), **GREEDY)
        info = session.info()
        # The window has five frames of 16 tokens, and a turn has more than 24 tokens.
        assert info.tokens <= 80
        assert info.messages <= 8
        record_sizes.append((tmp_path / f"{session.id}.session").stat().st_size)
    assert info.next_position > 150 * 24
    assert max(record_sizes[-50:]) < 1.2 * max(record_sizes[:30])


@pytest.mark.parametrize("as_turns", [False, True])
def test_a_chat_from_a_file_is_cut_though_it_gives_no_places(client, session, path, as_turns):
    """A chat may say only where each turn began, or not even that."""
    session.append([SYSTEM])
    length = session.info().tokens
    answer = session.generate(user("secret"), **GREEDY)
    messages = session.contents().messages
    if as_turns:
        messages[2]["first_token"] = session.info().tokens - answer.usage.completion_tokens
    imported = imported_with_chat(client, session, path, {"messages": messages})
    assert imported.fork(length=length).contents().messages == [SYSTEM]
    imported.pop(answer.usage.completion_tokens)
    assert imported.generate(**EMPTY_CHAT, **GREEDY).text == answer.text


@pytest.mark.parametrize("content", ["Who are you?", "a", "user"])
@pytest.mark.parametrize("hint", [{}, {"framing_start": 0}])
def test_a_chat_from_a_file_that_ends_in_a_header_gets_no_hidden_turn(
    client, session, path, content, hint
):
    session.append(user(content), add_generation_prompt=True)
    message = {"role": "user", "content": content}
    if hint:
        start = len(client.tokenize("<|im_start|>user\n"))
        message["content_tokens"] = [start, start + len(client.tokenize(content))]
    imported = imported_with_chat(client, session, path, {"messages": [message], **hint})
    imported.append(user("Well?"))
    expected = client.tokenize([*user(content), *user("Well?")], add_generation_prompt=False)
    assert imported.contents().token_ids == expected


def test_a_fork_keeps_its_messages_if_the_template_leaves_an_empty_one_out(tmp_path):
    template = (
        "{% for m in messages if m.content %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}"
    )
    chat = [
        {"role": "system", "content": ""},
        *user("one"),
        *assistant(""),
        *user("two"),
        *assistant("three"),
    ]
    with client_with_template(tmp_path, template) as client:
        session = client.create_session()
        session.append(chat)
        length = session.info().tokens
        session.append(user("secret"))
        assert session.fork(length=length).contents().messages == chat


def test_undoing_an_exchange_keeps_a_system_message_that_is_printed_in_the_latest_turn(tmp_path):
    template = (
        "{% for m in messages[1:] %}<|im_start|>"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}"
    )
    chat = [SYSTEM, *user("one"), *assistant("two")]
    with client_with_template(tmp_path, template) as client:
        session = client.create_session()
        session.append(chat)
        length = session.info().tokens
        session.append(user("secret"))
        session.truncate(length)
        session.append(user("three"))
        assert session.contents().messages == chat + user("three")
        assert text_of(client, session).endswith("<|im_start|>Be brief. three<|im_end|>")


@pytest.mark.parametrize("tokenizer", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("layout", ["chatml", "headers", "instruct", "reasoning", "turns"])
def test_every_fork_holds_the_text_of_its_tokens_whatever_the_template(tmp_path, layout, tokenizer):
    model = model_with(tmp_path, layout, tokenizer)
    # Each message has a sign of its own, which no template writes.
    signs = "#$%&*"
    contents = [" # one # ", "$ two $\n", "<think>so</think>\n% three %", "& four &", "* five *"]
    roles = ["system", "user", "assistant", "user", "assistant"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    with client_of("decode", "--state-dir", "off", model=model) as client:
        session = client.create_session()
        session.append(chat)
        tokens = session.contents().token_ids
        assert session.contents().messages == chat
        for length in range(len(tokens)):
            with session.fork(length=length) as fork:
                text, messages = client.detokenize(tokens[:length]), fork.contents().messages
            held = dict.fromkeys(roles, "")
            for message in messages:
                held[message["role"]] += message["content"]
            for sign, role in zip(signs, roles, strict=True):
                assert held[role].count(sign) == text.count(sign), (text, messages)


def test_a_window_goes_on_under_a_template_that_wants_turns_in_pairs(tmp_path):
    model = model_with(tmp_path, "turns", "byte_level")
    with client_of("decode", model=model) as client:
        session = client.create_session()
        for number in range(8):
            reply = session.generate(
                user(f"Number {number}"), window=kvrelay.Window(0, 2), **GREEDY
            )
            assert session.contents().messages[-1:] == assistant(reply.text)
