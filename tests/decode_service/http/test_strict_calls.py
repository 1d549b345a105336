"""Strict calls in Gemma 4's format, whose arguments are not JSON, on random weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import Draft202012Validator

from harness.calls import post_json, user
from harness.checkpoints import chat_format_copy
from harness.schemas import make_schema

ODD_KEYS = {
    "a:b": {"const": {"x y": ["1", None]}},
    " ": {"type": "string"},
    "n": {"enum": [1, "2"]},
}


def parameters_of(seed):
    value = make_schema(seed)
    shared = {name: value.pop(name) for name in ("$defs", "definitions") if name in value}
    properties = {"value": value} if seed else ODD_KEYS
    return {"type": "object", "properties": properties, "required": list(properties), **shared}


@pytest.mark.parametrize(("kind", "count"), [("special", 80), ("added", 20)])
def test_every_finished_call_meets_its_schema(fleet, tmp_path, kind, count):
    worker = fleet.decode(model=chat_format_copy(tmp_path / "model", "gemma4", kind))
    client = fleet.client(worker)
    assert client.model_info().tool_format == "gemma4"
    # Left to chance, few strings and lists would ever close.
    closers = {client.tokenize(text)[-1]: 6 for text in ('<|"|>', "]", "}", ",", "@", ".")}
    closers[client.tokenize("<|channel>")[-1]] = -100  # Nor would the reasoning.

    def finishes(seed):
        schema = parameters_of(seed)
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        [choice] = post_json(
            worker.url + "/v1/chat/completions",
            messages=user("Hi"),
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "f"}},
            logit_bias=closers,
            seed=seed,
            max_tokens=300,
        )["choices"]
        if choice["finish_reason"] == "length":
            return False
        [call] = choice["message"]["tool_calls"]
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        validator.validate(json.loads(call["function"]["arguments"]))
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(finishes, range(count))) >= count / 2
