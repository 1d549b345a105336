#!/usr/bin/env python3
"""Records how transformers renders answers in each format of tool calls.

Writes tests/data/chat/expected.json, with one small template of our own for each format.
Needs the packages of tools/requirements-reference.txt.
"""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"

# ANSWER writes the message `m`, and CALL the function `f` of the call `c`.
FRAME = (
    "{% macro bare(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ bare(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ bare(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}ANSWER"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
ARGUMENTS = "{{ f.arguments | tojson }}"
XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>"
    "\n{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>"
)
CHECK_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"


def answer(call: str, separator: str = "", around: str = "@", thought: str = "") -> str:
    """In `around` and `thought`, @ stands for the calls and for the reasoning."""
    loop = (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + ("{{ '' if loop.last else " + json.dumps(separator) + " }}{% endfor %}")
    )
    reasoning = "{% if m.thinking %}" + thought.replace("@", "{{ m.thinking }}") + "{% endif %}"
    calls = "{% if m.tool_calls %}" + around.replace("@", loop) + "{% endif %}"
    return reasoning + "{{ m.content }}" + calls


def json_call(key: str = "arguments", more: str = "") -> str:
    return '{"name": "{{ f.name }}", "' + key + '": ' + ARGUMENTS + more + "}"


THINK = "<think>\n@\n</think>\n\n"
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
FORMATS: dict[str, dict[str, Any]] = {
    "hermes": {
        "answer": answer("<tool_call>\n" + json_call() + "\n</tool_call>", "\n", thought=THINK),
        "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    },
    "qwen_xml": {"answer": answer(XML, "\n", thought=THINK)},
    "llama_json": {"answer": answer(json_call("parameters")), "special": ["<|python_tag|>"]},
    "mistral": {
        "answer": answer(
            CHECK_ID + json_call(more=', "id": "{{ c.id }}"'), ", ", "[TOOL_CALLS][@]"
        ),
        "special": MISTRAL,
    },
    "mistral_args": {
        "answer": answer("[TOOL_CALLS]{{ f.name }}[ARGS]" + ARGUMENTS, thought="[THINK]@[/THINK]"),
        "special": MISTRAL,
    },
    "mistral_call_id": {
        "answer": answer("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS),
        "special": MISTRAL,
    },
    "granite": {
        "answer": answer(json_call(), ", ", "<|tool_call|>[@]"),
        "special": ["<|tool_call|>"],
    },
    "gemma4": {
        "answer": answer(
            "<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>",
            thought="<|channel>thought\n@\n<channel|>",
        ),
        "special": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    },
    "harmony": {
        "answer": "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS + "{% else %}"
        "<|channel|>final<|message|>{{ m.content }}{% endif %}",
        "special": ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"],
    },
    "response_template": {
        "answer": answer("<use {{ f.name }}>" + ARGUMENTS + "</use>", thought="<hm>@</hm>"),
        "response_template": {
            "start_anchor": "<|im_start|>assistant:",
            "fields": {
                "thinking": {"open": "<hm>", "close": "</hm>"},
                "tool_calls": {
                    "open_pattern": r"\s*<use (?P<name>\w+)>",
                    "close": "</use>",
                    "repeats": True,
                    "content": "json",
                    "transform": {"name": "{name}", "arguments": "{content}"},
                },
                "content": {"close": "<|im_end|>"},
            },
        },
    },
}

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "data": {"type": "object"},
}
TOOLS = [
    {"name": "note", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "now"},
]
TRICKY = ' é😀 "q" \\ }] </tool_call> <tool_call> </function> [TOOL_CALLS]\n<|end|> '
CALLS: list[list[tuple[str, dict[str, Any]]]] = [
    [],
    [("now", {})],
    [("note", {"text": "12", "count": 12, "flag": True})],
    [("note", {"text": TRICKY, "flag": None, "data": {"a": [1.5, "x,y", {}], "b": False}})],
    [("note", {"text": "true"}), ("now", {})],
]


def record(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(DATA / "tokenizers" / "byte_level")
    template = FRAME.replace("ANSWER", spec["answer"])
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    question = {"role": "user", "content": "Hi"}

    def render(messages: list[Any], **options: bool) -> str:
        options |= {"tokenize": False}
        return str(
            tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)
        )

    prompt = render([question], add_generation_prompt=True)
    has_one_call = name in ("harmony", "llama_json")
    answers = []
    for calls in CALLS[:-1] if has_one_call else CALLS:
        content = "" if calls and (has_one_call or len(calls) == 1) else "So 1 < 2, [é]."
        thinking = "Hm, <b>.\nYes." if "{{ m.thinking }}" in template and len(calls) < 2 else ""
        functions = [{"name": tool, "arguments": arguments} for tool, arguments in calls]
        message = {"role": "assistant", "content": content, "thinking": thinking}
        tool_calls = [{"id": "abc123xyz", "function": function} for function in functions]
        text = render([question, message | {"tool_calls": tool_calls}]).removeprefix(prompt)
        if "response_template" in spec:
            parsed = tokenizer.parse_response(text, spec["response_template"], prefix=prompt)
            assert parsed.get("tool_calls", []) == functions
        text = text.removesuffix("<|im_end|>")
        answers.append(
            {"text": text, "reasoning": thinking, "content": content, "calls": functions}
        )
    begun = {"role": "assistant", "content": "Well, "}
    return {key: value for key, value in spec.items() if key != "answer"} | {
        "template": template,
        "tools": TOOLS,
        "prompt": prompt,
        "continued": render([question, begun], continue_final_message=True),
        "answers": answers,
    }


def main() -> None:
    cases = {name: record(name, spec) for name, spec in FORMATS.items()}
    lines = (f"{json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in cases.items())
    (DATA / "chat" / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
