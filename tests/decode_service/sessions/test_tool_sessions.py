"""Sessions that hold tool calls, results and reasoning."""

import json
import shutil

import pytest

import kvrelay
from harness.agent import HISTORY, ONE_CALL, QUESTION, SIGNS, TOOLS
from harness.calls import GREEDY, command, user
from harness.checkpoints import tiny_copy
from harness.paths import DATA
from harness.workers import client_of, started

SAMPLES = DATA / "state/tools-v1"
# CALLS stands for the calls of a message that the template shows.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\\n' }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in CALLS %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if reasoning_effort != 'none' %}<think>{% endif %}{% endif %}"""
ALL_CALLS, FIRST_CALL = "(m.tool_calls or [])", "(m.tool_calls or [])[:1]"
# These tokens come back as themselves, and a line break is white space that a parser holds back.
WORDS = " the a of\n"


def thinking_model(folder, calls):
    model = tiny_copy(folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("CALLS", calls))
    return model


@pytest.fixture(scope="module")
def thinking_worker(tmp_path_factory):
    model = thinking_model(tmp_path_factory.mktemp("thinking"), ALL_CALLS)
    with started("decode", "--state-dir", "off", model=model) as worker:
        yield worker


@pytest.fixture
def thinker(thinking_worker):
    with thinking_worker.client() as client:
        yield client
        for info in client.list_sessions().sessions:
            client.session(info.id).delete()


@pytest.fixture(params=["generic", "own format", "one call in a message"])
def any_client(request, tmp_path):
    if request.param == "one call in a message":
        with client_of("decode", model=thinking_model(tmp_path, FIRST_CALL)) as client:
            yield client
    else:
        yield request.getfixturevalue("client" if request.param == "generic" else "thinker")


def text_of(client, session):
    return client.detokenize(session.contents().token_ids)


@pytest.mark.sanitized
def test_a_loop_that_sends_only_results_gets_the_answers_of_the_whole_chat(client, session):
    history, new, length = [], QUESTION, 0
    for step in range(3):
        reply = session.generate(new, **ONE_CALL, seed=step)
        history += new
        assert reply.choices == client.generate(history, **ONE_CALL, seed=step).choices
        prompt = client.tokenize(history, tools=TOOLS)
        assert session.contents().token_ids == prompt + reply.token_ids
        history.append(reply.message)
        assert session.contents().messages == history
        # Only the last answer may be spelled otherwise when it is read back.
        assert reply.usage.cached_tokens >= length
        length = len(prompt)
        new = [reply.tool_calls[0].result(f"{step} degrees")]


def test_a_generated_call_stays_only_with_all_its_tokens(session):
    reply = session.generate(QUESTION, **ONE_CALL)
    session.pop(1)  # the end token
    assert session.contents().messages == [*QUESTION, reply.message]
    session.pop(1)
    assert session.contents().messages == [*QUESTION, {"role": "assistant", "content": ""}]


def test_a_call_that_is_cut_short_and_finished_keeps_its_id(client, session):
    whole = client.generate(QUESTION, **ONE_CALL, seed=1)
    count = next(n for n in range(200) if "city" in client.detokenize(whole.token_ids[:n]))
    (start,) = session.generate(QUESTION, **{**ONE_CALL, "max_tokens": count}, seed=1).tool_calls
    assert start.arguments != whole.tool_calls[0].arguments
    session.append(whole.token_ids[count:])
    assert session.contents().messages == [*QUESTION, whole.message]


def test_results_after_calls_cost_only_their_own_tokens(any_client):
    session = any_client.create_session()
    first = {**HISTORY[1], "tool_calls": HISTORY[1]["tool_calls"][:1]}
    session.append([HISTORY[0], first], tools=TOOLS)
    length = session.info().tokens
    assert session.append([HISTORY[2]], tools=TOOLS).cached_tokens == length


def test_a_turn_without_tools_describes_none(client, session):
    session.append(HISTORY, tools=TOOLS)
    session.append(QUESTION)
    expected = client.tokenize(HISTORY + QUESTION, add_generation_prompt=False)
    assert session.contents().token_ids == expected


def assert_holds_only_the_text_of_its_tokens(client, session, whole_text):
    contents = session.contents()
    text, held = client.detokenize(contents.token_ids), json.dumps(contents.messages)
    for sign in filter(whole_text.count, SIGNS):
        # Calls go as a whole.
        allowed = {0, text.count(sign)} if sign in "@~" else {text.count(sign)}
        assert held.count(sign) in allowed, (sign, text, held)


def test_no_cut_leaves_reasoning_or_a_call_whose_tokens_are_gone(any_client):
    session = any_client.create_session()
    session.append(HISTORY, tools=TOOLS)
    assert session.contents().messages == HISTORY
    tokens, text = session.contents().token_ids, text_of(any_client, session)
    first = next(
        n for n in range(len(tokens), 0, -8) if "#" not in any_client.detokenize(tokens[:n])
    )
    for length in range(first, len(tokens), 2):
        with session.fork(length=length) as fork:
            assert_holds_only_the_text_of_its_tokens(any_client, fork, text)
    for index in range(first, len(tokens)):
        if set(any_client.detokenize([tokens[index]])) & set(SIGNS):
            with session.fork() as fork:
                fork.remove(index, index + 1)
                assert_holds_only_the_text_of_its_tokens(any_client, fork, text)


def test_a_fork_after_the_calls_keeps_them_and_one_within_them_never_gets_them_back(thinker):
    session = thinker.create_session()
    session.append(HISTORY[:2], tools=TOOLS)
    length = session.info().tokens
    session.append(HISTORY[2:], tools=TOOLS)
    assert session.fork(length=length - 2).contents().messages == HISTORY[:2]
    fork = session.fork(length=length - 12)
    fork.append(user("Well?"), tools=TOOLS)
    assert "@" not in text_of(thinker, fork)
    assert "<think>% three %</think>$ two $<|im_end|>" in text_of(thinker, fork)


@pytest.mark.parametrize("uses_own_format", [False, True])
def test_an_edited_session_goes_on_with_its_tools_and_refuses_others(
    client, thinker, uses_own_format
):
    chosen = thinker if uses_own_format else client
    session = chosen.create_session()
    session.append(HISTORY[:2], tools=TOOLS)
    session.remove(0, 1)
    for messages in (HISTORY[2:3], HISTORY[3:], QUESTION):
        session.append(messages, tools=TOOLS)
    expected = chosen.tokenize(HISTORY + QUESTION, tools=TOOLS, add_generation_prompt=False)
    assert text_of(chosen, session) == chosen.detokenize(expected[1:])
    assert session.contents().messages == HISTORY + QUESTION
    with pytest.raises(kvrelay.FailedPreconditionError, match="other tools"):
        session.append(QUESTION, tools=[{"name": "clock"}])


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("turn", [{"prompt": [], "continue_final_message": True}, {}])
def test_reasoning_that_is_cut_short_and_continued_loses_nothing(thinker, turn, is_edited):
    sampling = {"logit_bias": dict.fromkeys(thinker.tokenize(WORDS), 100), "temperature": 5}
    session = thinker.create_session()
    tokens = session.generate(QUESTION, max_tokens=2, seed=0, **sampling).token_ids
    if is_edited:
        session.remove(0, 1)
    for seed in range(1, 9):
        reply = session.generate(**turn, max_tokens=2, seed=seed, **sampling)
        assert not (reply.text if turn else reply.reasoning)
        tokens += reply.token_ids
    reasoning = thinker.detokenize(tokens).strip()
    assert "\n" in reasoning
    session.append("</think>Done")
    answer = {"role": "assistant", "content": "Done", "reasoning": reasoning}
    assert session.contents().messages == [*QUESTION, answer]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_message_that_the_caller_begins_is_continued(client, session, is_edited):
    session.append(QUESTION)
    if is_edited:
        session.remove(0, 1)
    start = {"role": "assistant", "content": "It is"}
    text = session.generate([start], continue_final_message=True, **GREEDY).text
    text += session.generate([], continue_final_message=True, **GREEDY).text
    assert session.contents().messages == [*QUESTION, {**start, "content": "It is" + text}]


def test_the_command_shows_reasoning_apart_and_passes_the_effort_on(thinker, thinking_worker):
    flags = ["generate", "--chat", "--prompt", "Hi", "--temperature", 0, "--max-tokens", 5]
    expected = thinker.generate(user("Hi"), temperature=0, max_tokens=5).reasoning
    result = command(thinking_worker.grpc, *flags)
    assert (result.stdout, result.stderr) == ("\n", f"reasoning: {expected}\n")
    result = command(thinking_worker.grpc, *flags, "--reasoning-effort", "none")
    assert result.stdout.strip() and not result.stderr


def test_calls_survive_a_file_that_python_rewrites(client, session, path):
    session.append(HISTORY, tools=TOOLS)
    session.save(path)
    kvrelay.save_state_dict(kvrelay.load_state_dict(path), path)
    assert client.import_sessions(path)[0].contents() == session.contents()


def test_a_chat_from_a_file_may_have_parts_a_null_content_and_no_places(client, session, path):
    chat = [user("a\nb")[0], {**HISTORY[1], "content": ""}, HISTORY[2]]
    session.append(chat)
    session.save(path)
    state = kvrelay.load_state_dict(path)
    written = [{**chat[0], "content": ["a", "b"]}, {**chat[1], "content": None}, chat[2]]
    state.chats = [json.dumps({"messages": written, "spells_tokens": True})]
    kvrelay.save_state_dict(state, path)
    (imported,) = client.import_sessions(path)
    assert "@" not in str(imported.fork(length=20).contents().messages)
    imported.append(QUESTION)
    assert imported.contents().messages == chat + QUESTION
    imported.save(path)
    stored = json.loads(kvrelay.load_state_dict(path).chats[0])["messages"]
    assert [message["content"] for message in stored[:2]] == [["a", "b"], None]
    imported.truncate(stored[0]["content_tokens"][0] + 1)
    assert imported.contents().messages == user("a")


def test_the_stored_sample_opens(tmp_path):
    state_dir = shutil.copytree(SAMPLES / "state-dir", tmp_path / "state")
    with client_of("decode", "--state-dir", state_dir) as client:
        session = client.find_session("agent")
        assert session.contents().messages == HISTORY
        session.remove(0, 1)
        session.append(QUESTION, tools=TOOLS)  # It knows that these are its tools.


def test_calls_move_to_a_peer_with_their_session(fleet):
    first, second = fleet.peers(2)
    session = fleet.client(first).create_session()
    session.append(HISTORY, tools=TOOLS)
    moved = fleet.client(second).session(session.id)
    moved.append(QUESTION, tools=TOOLS)
    first.stop()
    assert moved.contents().messages == HISTORY + QUESTION
