"""Constrained answers on the OpenAI routes. The jsonschema package and `re` judge them."""

import json
import os
import re
import signal
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from harness.calls import http, post_json, user
from harness.checkpoints import random_copy
from harness.processes import eventually
from harness.schemas import make_schema

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
END_TOKEN = 2

PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "age": {"enum": [1, 2]}},
    "required": ["kind", "age"],
}
PET_TEXT = r'\{\s*"kind":\s*"(cat|dog)",\s*"age":\s*[12]\s*\}'
YES_OR_NO = 'root ::= ("yes" | "no") "!"'
TAG = {
    "type": "structural_tag",
    "format": {
        "type": "tag",
        "begin": "<pet>",
        "content": {"type": "json_schema", "json_schema": PET},
        "end": "</pet>",
    },
}
UNIQUE = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
# To multiply out its alternatives takes 2**40 steps.
ENDLESS = {"allOf": [{"anyOf": [{"type": "null"}, {"type": "null"}]}] * 40}


def in_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chat(worker, **fields):
    return post_json(worker.url + CHAT, **{"messages": user("Hi"), "max_tokens": 200} | fields)


def contents(reply):
    return [choice["message"]["content"] for choice in reply["choices"]]


@pytest.fixture(scope="module")
def brevity(served):
    """A logit bias for what ends a JSON value, which the tiny model has never seen."""
    tokens = [post_json(served.url + "/tokenize", prompt=text)["tokens"] for text in '"]},']
    return {str(token): 7 for (token,) in tokens} | {str(END_TOKEN): 7}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        pytest.param(in_format(PET), PET_TEXT, marks=pytest.mark.sanitized),
        ({"response_format": {"type": "json_schema", "schema": PET}}, PET_TEXT),
        ({"response_format": {"type": "json_object", "schema": PET}}, PET_TEXT),
        ({"response_format": TAG}, f"<pet>{PET_TEXT}</pet>"),
        ({"structured_outputs": {"json": PET, "regex": None, "_backend": None}}, PET_TEXT),
        ({"structured_outputs": {"regex": "[ab]{3}", "disable_fallback": True}}, "[ab]{3}"),
        ({"structured_outputs": {"choice": ["é", "a b"]}}, "é|a b"),
        ({"structured_outputs": {"grammar": YES_OR_NO}}, "(yes|no)!"),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, f"<pet>{PET_TEXT}</pet>"),
        ({"guided_json": PET, "response_format": {"type": "text"}}, PET_TEXT),
        ({"guided_regex": "[ab]{3}", "guided_decoding_backend": "xgrammar"}, "[ab]{3}"),
        ({"guided_choice": ["é", "a b"]}, "é|a b"),
        ({"guided_grammar": YES_OR_NO}, "(yes|no)!"),
        ({"structural_tag": json.dumps(TAG)}, f"<pet>{PET_TEXT}</pet>"),
        ({"json_schema": json.dumps(PET)}, PET_TEXT),
        ({"grammar": YES_OR_NO}, "(yes|no)!"),
        ({"regex": "[ab]{3}"}, "[ab]{3}"),
        ({"ebnf": YES_OR_NO}, "(yes|no)!"),
    ],
)
def test_each_spelling_of_a_constraint_holds_on_both_routes(served, fields, pattern):
    num_ignored = served.metric("ignored_fields_total")
    texts = contents(chat(served, seed=1, **fields))
    reply = post_json(served.url + TEXT, prompt=["a", "b"], seed=1, max_tokens=200, **fields)
    for text in texts + [choice["text"] for choice in reply["choices"]]:
        assert re.fullmatch(pattern, text)
    assert served.metric("ignored_fields_total") == num_ignored


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"response_format": {"type": "json_object"}}, dict),
        ({"structured_outputs": {"json_object": True}}, dict),
        ({"guided_json": {}}, object),
    ],
)
def test_json_without_a_schema_is_json(served, brevity, fields, kind):
    [comma] = post_json(served.url + "/tokenize", prompt=",")["tokens"]
    bias = dict.fromkeys(brevity, 30) | {str(comma): 0}
    for text in contents(chat(served, n=4, seed=1, logit_bias=bias, **fields)):
        assert isinstance(json.loads(text), kind)


@pytest.mark.parametrize(
    ("schema", "value"),
    [({"type": "object", "properties": {}}, {}), ({"type": "array", "maxItems": 0}, [])],
)
def test_white_space_in_an_empty_value_is_followed_only_by_its_end(served, schema, value):
    # Hot sampling tries tokens such as " tr", which could follow white space in other JSON.
    reply = chat(served, n=32, seed=1, temperature=2, guided_json=schema)
    assert [json.loads(text) for text in contents(reply)] == [value] * 32


def test_the_openai_package_parses_an_answer_whole_and_streamed(served):
    class Owner(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)

    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        is_tame: bool
        owner: Owner | None

    request = {"model": "tiny", "messages": user("Hi"), "response_format": Pet, "seed": 1, "n": 2}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as api:
        whole = [choice.message.parsed for choice in api.chat.completions.parse(**request).choices]
        with api.chat.completions.stream(**request) as stream:
            streamed = [each.message.parsed for each in stream.get_final_completion().choices]
    assert [type(pet) for pet in whole] == [Pet, Pet]
    assert streamed == whole


@pytest.mark.parametrize("weights", ["trained", "random"])
def test_every_finished_answer_meets_its_schema(served, fleet, brevity, pool, tmp_path, weights):
    worker = served if weights == "trained" else fleet.decode(model=random_copy(tmp_path / "m", 1))

    # The trained model is so sure of its prose that it would seldom end a string.
    fields = {"logit_bias": brevity, "temperature": 1}
    if weights == "trained":
        fields = {"logit_bias": dict.fromkeys(brevity, 14), "temperature": 2}

    def finishes(seed):
        schema = make_schema(seed)
        [choice] = chat(worker, seed=seed, **fields, **in_format(schema))["choices"]
        if choice["finish_reason"] != "stop":
            return False
        formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
        validator = jsonschema.Draft202012Validator(schema, format_checker=formats)
        validator.validate(json.loads(choice["message"]["content"]))
        return True

    num_finished = sum(pool.map(finishes, range(200)))
    assert num_finished >= 160


def test_tokens_do_not_depend_on_other_choices_on_drafts_or_on_preemption(served, fleet, pool):
    item = {"type": "object", "properties": {"a long key": PET}, "required": ["a long key"]}
    schema = {"type": "array", "items": item, "minItems": 3}

    def tokens(worker, seed, n):
        fields = {"seed": seed, "n": n, "max_tokens": 100, "logprobs": True}
        choices = chat(worker, **fields, **in_format(schema))["choices"]
        return [choice["logprobs"]["content"] for choice in choices]

    undrafted = fleet.decode("--draft-tokens", 0)
    expected = [tokens(undrafted, seed, 3) for seed in range(4)]
    assert expected[0][0] != expected[0][1]
    assert tokens(served, 0, 1) == expected[0][:1]
    cramped = fleet.decode("--page-size", 4, "--kv-memory", "400KiB")
    for worker in (served, cramped):
        assert list(pool.map(tokens, [worker] * 4, range(4), [3] * 4)) == expected
    assert cramped.metric("preemptions_total") > 0
    eventually(cramped.is_idle)


def test_forced_text_is_accepted_as_drafts(served):
    # Nothing in it repeats, so the look-up drafter could guess none of it.
    text = "Quick zephyrs blow, vexing daft Jim; 0123456789 times."
    reply = chat(served, guided_choice=[text], temperature=0)
    assert contents(reply) == [text]
    assert reply["kvrelay"]["accepted_draft_tokens"] > reply["usage"]["completion_tokens"] / 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        # The grammar compiler refuses these.
        pytest.param(in_format(UNIQUE), "tags/uniqueItems", marks=pytest.mark.sanitized),
        ({"structured_outputs": {"json": UNIQUE}}, "uniqueItems"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "$ref"),
        ({"guided_json": {"allOf": [{"$ref": "#"}]}}, "cycle"),
        ({"guided_json": {"const": "a" * 1_100_000}}, "limit"),
        ({"regex": r"(a)\1"}, "regular expression"),
        ({"regex": "(" * 5000}, "regular expression"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"response_format": {"type": "structural_tag"}}, "structural tag"),
        # These are refused as they are read.
        ({"response_format": {"type": "yaml"}}, "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema is missing"),
        ({"json_schema": "{"}, "cannot be read"),
        ({"json_schema": "[" * 5000}, "nests"),
        ({"guided_json": 1}, "JSON object"),
        ({"guided_choice": ["a", 1]}, "list of strings"),
        ({"regex": "a", "guided_json": PET}, "combined with guided_json"),
        ({"structured_outputs": {"regex": "a"}} | in_format(PET), "with response_format"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "only one"),
        ({"structured_outputs": {"jsn": PET}}, "jsn"),
        ({"structured_outputs": {"json": PET, "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"structured_outputs": {"disable_any_whitespace": True}}, "disable_any_whitespace"),
        ({"grammar_lazy": True, "grammar": YES_OR_NO}, "structural_tag"),
        ({"ignore_eos": True, "regex": "a"}, "grammar"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(served, fields, cause, stream):
    _, text = http(served.url + CHAT, {"messages": user("Hi"), "stream": stream, **fields})
    # On a busy machine a stream may have begun, and then its last event is the error.
    error = json.loads(text.split("data: ")[-1])["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", next(iter(fields)))
    assert cause in error["message"]


def children_of(worker):
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = path.read_text().rpartition(")")[2].split()[1]
        except OSError:
            continue  # The process has ended.
        if int(parent) == worker.process.pid:
            children.append(path.parent)
    return children


def test_a_schema_that_is_slow_to_compile_holds_up_nothing(fleet, pool):
    worker = fleet.decode()
    slow = pool.submit(http, worker.url + CHAT, {"messages": user("Hi"), **in_format(ENDLESS)})
    [compiler] = eventually(lambda: children_of(worker))

    assert chat(worker, max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5
    assert re.fullmatch(PET_TEXT, contents(chat(worker, seed=1, **in_format(PET)))[0])
    assert worker.probe("/live") == 200
    assert not slow.done()

    # The kernel sends this at the limit on CPU time, which the test need not wait for.
    os.kill(int(compiler.name), signal.SIGKILL)
    status, text = slow.result()
    assert (status, json.loads(text)["error"]["param"]) == (400, "response_format")
    assert contents(chat(worker, guided_choice=["well"])) == ["well"]
    eventually(worker.is_idle)
