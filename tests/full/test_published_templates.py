"""Chat templates as their models' makers publish them, against transformers.

They are not in this repository. REAL_TEMPLATES names a folder of *.jinja files.
"""

import copy
import json
import os
import shutil
from pathlib import Path

import jinja2
import pytest
from transformers import PreTrainedTokenizerFast

from harness.calls import post_json
from harness.paths import TINY
from harness.workers import started

FOLDER = os.environ.get("REAL_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="REAL_TEMPLATES is not set")

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "The next high tide", "parameters": CITY},
    }
]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "When is high tide in Cádiz?"}
CALL = {"name": "tide", "arguments": {"city": "Cádiz"}}
CHATS = [
    ([QUESTION], None),
    ([SYSTEM, QUESTION, {"role": "assistant", "content": "At noon."}, QUESTION], None),
    ([SYSTEM, QUESTION], TOOLS),
    (
        [
            QUESTION,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "call12345", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "call12345", "name": "tide", "content": "12:04"},
        ],
        TOOLS,
    ),
]


def as_sent(messages):
    """Over HTTP, a call's arguments are JSON text."""
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize(
    "template", sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else [None], ids=str
)
def test_a_chat_gets_the_prompt_that_transformers_renders(template, tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    reference.bos_token = reference.eos_token
    reference.chat_template = template.read_text()
    reference.save_pretrained(tmp_path)
    num_compared = 0
    with started("decode", model=tmp_path) as worker:
        for messages, tools in CHATS:
            # For a template that ignores tools, kvrelay adds a format of its own.
            if tools and "tool_calls" not in reference.chat_template:
                continue
            try:
                expected = reference.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=True, tokenize=False
                )
            except jinja2.TemplateError:
                continue
            body = {"messages": as_sent(messages), **({"tools": tools} if tools else {})}
            tokens = post_json(worker.url + "/tokenize", **body)["tokens"]
            assert reference.decode(tokens) == expected
            num_compared += 1
    assert num_compared > 0
