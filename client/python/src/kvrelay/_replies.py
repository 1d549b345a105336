"""Turns the workers' messages into results."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from kvrelay._connection import Service
from kvrelay._proto import Proto, enum_word
from kvrelay.results import Choice, Completion, Logprobs, Timing, ToolCall, Usage

Result = TypeVar("Result")


def convert(result_class: type[Result], message: Proto, **given: Any) -> Result:
    """Fills a dataclass from the message's fields of the same names, except those `given`."""
    fields: Any = dataclasses.fields(result_class)  # type: ignore[arg-type]
    rest = {field.name: _plain(message, field.name) for field in fields if field.name not in given}
    return result_class(**rest, **given)


def as_dict(message: Proto) -> dict[str, Any]:
    return {field.name: _plain(message, field.name) for field in message.DESCRIPTOR.fields}


def completion(message: Proto) -> Completion:
    return convert(
        Completion,
        message,
        choices=[_choice(choice) for choice in message.choices],
        usage=convert(Usage, message.usage),
        timing=convert(Timing, message.timing),
    )


def stream(inference: Service, fields: dict[str, Any]) -> Generator[Completion, None, None]:
    return inference.download("GenerateStream", _read_pieces, **fields)


def _read_pieces(request: Proto, pieces: Iterator[Proto]) -> Iterator[Completion]:
    for piece in pieces:
        _resume_after(request, piece)
        yield completion(piece)


def _resume_after(request: Proto, piece: Proto) -> None:
    """Updates `request` so that another worker would continue the stream after `piece`."""
    request.request_id = piece.request_id
    request.sampling.seed = piece.seed
    if request.session_id:
        request.session_revision = piece.session_revision
    while len(request.resume) < max(1, request.n):
        request.resume.add()
    for choice in piece.choices:
        request.resume[choice.index].token_ids.extend(choice.token_ids)
        request.resume[choice.index].finished |= bool(choice.finish_reason)


def _choice(message: Proto) -> Choice:
    logprobs = [
        Logprobs(
            row.sampled.token_id, row.sampled.logprob, {t.token_id: t.logprob for t in row.top}
        )
        for row in message.logprobs
    ]
    calls = [
        ToolCall(piece.index, piece.call.id, piece.call.name, piece.call.arguments_json)
        for piece in message.tool_calls
    ]
    return convert(Choice, message, logprobs=logprobs, tool_calls=calls)


def _plain(message: Proto, name: str) -> Any:
    if message.DESCRIPTOR.fields_by_name[name].enum_type:
        return enum_word(message, name)
    value = getattr(message, name)
    if isinstance(value, str | int | float):
        return value
    return as_dict(value) if hasattr(value, "DESCRIPTOR") else list(value)
