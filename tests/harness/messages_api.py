"""Requests through Anthropic's SDK, and a model that thinks."""

import json

import anthropic

from harness.calls import user
from harness.checkpoints import tiny_copy
from harness.processes import TIMEOUT_SECONDS

# Whole inputs are listed, since the tiny model would fill any room for white space.
COATS = [{"colour": "red", "glossy": True}, {"colour": 'sea "é"', "glossy": False}]
PAINT = {
    "name": "paint",
    "description": "Paints a door.",
    "input_schema": {"type": "object", "enum": COATS},
}

# A test sees what the template is given by making it raise that.
_TEMPLATE = """
{%- set prompt %}
{% if tools %}
<|im_start|>tools
{% for tool in tools %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}
<|im_end|>
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{% if turn.name %}{{ turn.name }}: {% endif %}{{ turn.content or '' }}
{%- for call in turn.tool_calls or [] %}
<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
{{- '</tool_call>' }}
{%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}
{% endif %}
{% endset %}
{% if 'SHOW' in prompt %}{{ raise_exception('BEGIN' ~ prompt ~ 'END') }}{% endif %}
{% if 'VARIABLES' in prompt %}
{% set variables = enable_thinking ~ ',' ~ reasoning_effort ~ ',' ~ thinking_budget %}
{{ raise_exception('BEGIN' ~ variables ~ 'END') }}
{% endif %}
{{ prompt }}"""


def thinking_model(folder):
    """The tiny model with a template for tools and reasoning.

    Its token for " the" is spelled "</think>", so that it soon ends its reasoning.
    """
    tiny_copy(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"]["</think>"] = model["vocab"].pop("Ġthe")
    model["merges"] = [pair for pair in model["merges"] if "Ġthe" not in (*pair, "".join(pair))]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def sdk(worker, **options):
    """A client that fails on any reply that does not fit the SDK's types."""
    options = {"api_key": "none", "timeout": TIMEOUT_SECONDS, "max_retries": 0, **options}
    return anthropic.Anthropic(
        base_url=worker.url, open_telemetry=False, _strict_response_validation=True, **options
    )


def body(**fields):
    """The body of a request for a short answer."""
    return {"model": "tiny", "max_tokens": 8, "messages": user("What is a page?"), **fields}


def ask(extra_body=None, **fields):
    """The SDK's arguments for such a request. It is greedy by default."""
    return body(**fields, extra_body={"temperature": 0, "seed": 1, **(extra_body or {})})


def both_ways(client, **fields):
    """Returns the whole reply, having checked that the SDK adds a stream up to the same."""

    def essence(message):
        blocks = [block.model_dump(exclude={"parsed_output"}) for block in message.content]
        usage = message.usage
        counts = (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens)
        return blocks, message.stop_reason, message.stop_sequence, counts

    whole = client.messages.create(**ask(**fields))
    with client.messages.stream(**ask(**fields)) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    return whole
