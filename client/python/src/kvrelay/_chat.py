"""Turns OpenAI-style messages, tools and schemas into the fields of requests, and back."""

import json
from collections.abc import Mapping
from typing import Any

from kvrelay._proto import Proto, enum_value
from kvrelay.errors import InvalidArgumentError
from kvrelay.results import ToolCall

STRUCTURE_OPTIONS = ("json_schema", "regex", "choices", "grammar", "structural_tag")


def chat_fields(messages: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a Chat. `options` are ChatOptions."""
    variables = options.get("template_variables")
    return {
        "messages": [_message_fields(message) for message in messages],
        "add_generation_prompt": options.get("add_generation_prompt"),
        "parse_control_tokens": options.get("parse_control_tokens"),
        "template_variables_json": json.dumps(dict(variables)) if variables else "",
        "tools": [_tool_fields(tool) for tool in options.get("tools") or []],
        "tool_choice": {
            **_tool_choice_fields(options.get("tool_choice")),
            "parallel_calls": options.get("parallel_tool_calls"),
        },
        "reasoning_effort": options.get("reasoning_effort"),
        "continue_final_message": options.get("continue_final_message"),
    }


def structured_output_fields(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the fields of a StructuredOutput. `options` are those of STRUCTURE_OPTIONS."""
    if len(options) > 1:
        raise InvalidArgumentError(f"{' and '.join(options)} exclude each other; give one")
    if "json_schema" in options:
        return {"json_schema": _schema_json(options["json_schema"])}
    if "structural_tag" in options:
        return {"structural_tag": _json_text(options["structural_tag"])}
    if "choices" in options:
        if isinstance(options["choices"], str):
            raise TypeError("choices is a list of texts")
        return {"choice": {"texts": list(options["choices"])}}
    return dict(options) or None


def message_dict(message: Proto) -> dict[str, Any]:
    """A ChatMessage in the form that a prompt takes, without the fields that it does not set."""
    result = {"role": message.role, "content": message.content}
    for name in ("name", "reasoning", "tool_call_id"):
        if message.HasField(name):
            result[name] = getattr(message, name)
    if message.tool_calls:
        result["tool_calls"] = [
            ToolCall(index, call.id, call.name, call.arguments_json).as_dict()
            for index, call in enumerate(message.tool_calls)
        ]
    return result


def _json_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)


def _schema_json(schema: Any) -> str:
    has_method = hasattr(schema, "model_json_schema")
    return _json_text(schema.model_json_schema() if has_method else schema)


def _function_of(item: Any, what: str) -> Mapping[str, Any]:
    """Takes {"type": "function", "function": {...}}, or the function's own members."""
    if not isinstance(item, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(item).__name__}")
    function = item.get("function", item)
    if item.get("type", "function") != "function" or "name" not in function:
        raise InvalidArgumentError(
            f'{what} must have the form {{"type": "function", "function": {{"name": ...}}}}'
        )
    return dict(function)


def _tool_fields(tool: Any) -> dict[str, Any]:
    function = _function_of(tool, "a tool")
    if unknown := function.keys() - {"type", "name", "description", "parameters", "strict"}:
        raise InvalidArgumentError(
            f"the tool {function['name']!r} has the unknown key {min(unknown)!r}; a tool takes "
            "name, description, parameters and strict"
        )
    parameters = function.get("parameters")
    return {
        "name": function["name"],
        "description": function.get("description"),
        "parameters_json": "" if parameters is None else _schema_json(parameters),
        "strict": function.get("strict"),
    }


def _tool_choice_fields(choice: Any) -> dict[str, Any]:
    if choice is None or choice == "auto":
        return {}
    if choice in ("none", "required"):
        return {"mode": enum_value("ToolMode", choice)}
    is_name = isinstance(choice, str)
    return {"name": choice if is_name else _function_of(choice, "tool_choice")["name"]}


def _call_fields(call: Any) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = call.as_dict()
    function = _function_of(call, "a tool call")
    arguments = _json_text(function.get("arguments", "{}"))
    return {"id": call.get("id"), "name": function["name"], "arguments_json": arguments}


def _part_text(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise InvalidArgumentError('a part of a content must be {"type": "text", "text": ...}')
    return str(part["text"])


def _message_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    # The openai package fills a message with empty members, such as `refusal` and `annotations`.
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    if isinstance(fields.get("content"), list):
        fields["content"] = "\n".join(_part_text(part) for part in fields["content"])
    if "reasoning_content" in fields:
        fields.setdefault("reasoning", fields.pop("reasoning_content"))
    fields["tool_calls"] = [_call_fields(call) for call in fields.get("tool_calls", [])]
    return fields
