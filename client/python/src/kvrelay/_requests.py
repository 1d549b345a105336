"""Turns prompts and options into the fields of requests."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from kvrelay._chat import STRUCTURE_OPTIONS, chat_fields, structured_output_fields
from kvrelay._proto import message_class
from kvrelay.errors import InvalidArgumentError
from kvrelay.options import ChatOptions, GenerateOptions, Prompt, Window

_CHAT_OPTIONS = ChatOptions.__optional_keys__


def prompt_fields(prompt: Prompt | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one member of the `prompt` oneof, or none. `options` are ChatOptions."""
    _refuse_unknown(options, _CHAT_OPTIONS)
    if isinstance(prompt, Mapping | bytes):
        raise TypeError(f"a prompt cannot be {type(prompt).__name__}: pass text or a list")
    items: Any = [] if prompt is None or _is_one_part(prompt) else prompt
    # An empty list is a chat only if it has a chat's options.
    is_empty_chat = isinstance(prompt, list) and not prompt and bool(options)
    if is_empty_chat or (items and all(isinstance(item, Mapping) for item in items)):
        return {"chat": chat_fields(items, options)}
    if options:
        raise InvalidArgumentError(f"{', '.join(options)}: only for a prompt of messages")
    if prompt is None:
        return {}
    parts = [_part(item) for item in items or [prompt]]
    return {"parts": {"parts": parts}} if items or "embeddings" in parts[0] else parts[0]


def generate_fields(prompt: Prompt | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a GenerateRequest. `options` are GenerateOptions."""
    _refuse_unknown(options, GenerateOptions.__optional_keys__)
    rest = {name: value for name, value in options.items() if value is not None}

    def take(names: Any) -> dict[str, Any]:
        return {name: rest.pop(name) for name in names if name in rest}

    fields = prompt_fields(prompt, take(_CHAT_OPTIONS))
    sampling = take(message_class("Sampling").DESCRIPTOR.fields_by_name)
    stopping = take(message_class("Stopping").DESCRIPTOR.fields_by_name)
    if isinstance(stopping.get("stop"), str):
        stopping["stop"] = [stopping["stop"]]
    sequences = stopping.get("stop_token_sequences", [])
    stopping["stop_token_sequences"] = [{"ids": as_list(ids)} for ids in sequences]
    fields["structured_output"] = structured_output_fields(take(STRUCTURE_OPTIONS))
    rest["window"] = window_fields(rest.get("window"))
    return {**fields, **rest, "sampling": sampling, "stopping": stopping}


def window_fields(window: Window | None) -> dict[str, int] | None:
    return None if window is None else dataclasses.asdict(window)


def as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _refuse_unknown(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")


def _is_one_part(prompt: Any) -> bool:
    if isinstance(prompt, str) or hasattr(prompt, "ndim"):
        return True
    return all(isinstance(item, numbers.Integral) for item in prompt)


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, Mapping | numbers.Number):
        raise TypeError("a prompt's parts are text, lists of token ids and arrays of embeddings")
    if getattr(part, "ndim", 1) == 1:
        return {"token_ids": {"ids": as_list(part)}}
    if part.ndim != 2 or "float" not in str(part.dtype):
        raise InvalidArgumentError(
            f"an array of {part.dtype} {list(part.shape)} is neither token ids [tokens] nor "
            "embeddings [tokens, hidden_size]; a prompt has no batch dimension"
        )
    return {"embeddings": {"values": part.reshape(-1).tolist(), "hidden_size": part.shape[1]}}
