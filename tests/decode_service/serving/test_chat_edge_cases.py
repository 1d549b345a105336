"""Chat messages follow their tokens in awkward cases, and fields that are off are served."""

import json
import shutil

import pytest

import kvrelay
from harness.calls import GREEDY, http, user
from harness.paths import TINY
from harness.workers import client_of, started

INSTRUCT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
FIRST_MESSAGE_IN_LATEST_TURN = (
    "{% for m in messages[1:] %}<|im_start|>"
    "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}"
)
PASSWORD = "The password is swordfish."
END_OF_TEXT, IM_START = 0, 1


def assistant(text):
    return [{"role": "assistant", "content": text}]


def client_with_template(folder, template):
    model = shutil.copytree(TINY, folder / "model")
    (model / "chat_template.jinja").write_text(template)
    return client_of("decode", model=model)


def test_an_imported_content_is_not_looked_for_inside_the_next_message(tmp_path):
    with client_with_template(tmp_path, INSTRUCT) as client:
        session = client.create_session()
        session.add_turn("Paris", "my secret is Paris")
        messages = [{**message, "first_token": 0} for message in session.contents().messages]
        path = tmp_path / "state.safetensors"
        session.save(path)
        state = kvrelay.load_state_dict(path)
        state.chats = [json.dumps({"messages": messages})]
        kvrelay.save_state_dict(state, path)
        [imported] = client.import_sessions(path)
        question_end = len(client.tokenize("[INST] Paris [/INST]"))
        assert imported.fork(length=question_end).contents().messages == user("Paris")

        imported.remove(question_end, len(client.tokenize("[INST] Paris [/INST] my secret is")))
        assert imported.contents().messages == user("Paris") + assistant(" Paris")


def test_an_append_leaves_an_answers_special_tokens_as_each_turn_wrote_them(client, session):
    session.generate(user("Hi"), logit_bias={IM_START: 100}, max_tokens=2, keep_special_tokens=True)
    session.append([END_OF_TEXT, *client.tokenize(" a")])
    session.append(" the")
    kept = "<|im_start|><|im_start|> a"
    assert session.contents().messages == user("Hi") + assistant(kept + " the")
    session.pop(len(client.tokenize(" the")))
    assert session.contents().messages == user("Hi") + assistant(kept)


@pytest.mark.parametrize("closing", ["<|im_end|>\n", ""])
def test_appended_text_joins_an_answer_only_up_to_the_next_turn(session, closing):
    start = session.generate(user("Hi"), **GREEDY).text
    session.append(f" end{closing}<|im_start|>user\nsecret")
    session.generate(**GREEDY)
    assert session.contents().messages == user("Hi") + assistant(start + " end")


@pytest.mark.parametrize("undoes_a_turn", [False, True])
def test_a_system_message_without_tokens_goes_with_the_message_after_it(tmp_path, undoes_a_turn):
    chat = [{"role": "system", "content": PASSWORD}, *user("one"), *assistant("two")]
    with client_with_template(tmp_path, FIRST_MESSAGE_IN_LATEST_TURN) as client:
        session = client.create_session()
        session.append(chat)
        if undoes_a_turn:
            length = session.info().tokens
            session.append(user("secret"))
            session.truncate(length)
        assert session.contents().messages == chat

        session.truncate(1)
        assert session.contents().messages == []
        session.save(tmp_path / "export")
        assert b"swordfish" not in (tmp_path / "export").read_bytes()


@pytest.mark.parametrize(
    ("role", "kept_text", "left"), [("user", "", []), ("system", "The", ["The"])]
)
def test_only_a_whole_system_message_outlives_its_tokens(tmp_path, role, kept_text, left):
    chat = [{"role": role, "content": PASSWORD}, *user("one"), *assistant("two"), *user("three")]
    with client_with_template(tmp_path, FIRST_MESSAGE_IN_LATEST_TURN) as client:
        session = client.create_session()
        session.append(chat)
        before = "<|im_start|>one<|im_end|><|im_start|>two<|im_end|><|im_start|>"
        session.truncate(len(client.tokenize(before + kept_text)))
        contents = [message["content"] for message in session.contents().messages]
        assert contents == [*left, "one", "two"]


@pytest.fixture(scope="module")
def ask():
    with started("decode") as worker:
        body = {"messages": user("Hi"), "temperature": 0, "max_tokens": 4}
        yield lambda **fields: http(worker.url + "/v1/chat/completions", body | fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_predict", -1),
        ("structured_outputs", False),
        ("structured_outputs", {"json": None}),
        ("structured_outputs", {"regex": "", "choice": [], "disable_fallback": False}),
        ("response_format", {"type": None}),
        ("response_format", False),
        ("mirostat", False),
        ("modalities", False),
        ("function_call", ""),
        ("tools", False),
        ("verbosity", ""),
    ],
)
def test_a_value_that_asks_for_nothing_is_served(ask, name, value):
    status, text = ask(**{name: value})
    assert status == 200, text
    assert json.loads(text)["choices"] == json.loads(ask()[1])["choices"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_predict", 0),
        ("structured_outputs", True),
        ("response_format", {"json_schema": {}}),
        ("prompt_logprobs", 0),
    ],
)
def test_an_empty_looking_value_that_asks_for_something_is_refused(ask, name, value):
    status, text = ask(**{name: value})
    assert (status, json.loads(text)["error"]["param"]) == (400, name)
