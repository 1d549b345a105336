"""What a request is made of. proto/kvrelay/v1/inference.proto gives each field's range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict


class Array(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def ndim(self) -> int: ...

    def tolist(self) -> Any: ...


class HasJsonSchema(Protocol):
    """A Pydantic model's class, for example."""

    def model_json_schema(self) -> dict[str, Any]: ...


Message: TypeAlias = Mapping[str, Any]
"""{"role": ..., "content": ...}, and as in OpenAI's API any `tool_calls`, `tool_call_id`, `name`
or `reasoning`."""

Tool: TypeAlias = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "parameters": ...}}, or the inner dict alone."""

Part: TypeAlias = str | Sequence[int] | Array
"""Text, token ids, or embeddings of shape [tokens, hidden_size]."""

Prompt: TypeAlias = str | Array | Sequence[int | Message | Part]
"""A part, a list of parts, or a list of messages."""

DType: TypeAlias = Literal["f32", "f16", "bf16", "int8", "fp8"]
PositionMode: TypeAlias = Literal["keep", "compact"]


@dataclass(frozen=True)
class Window:
    """The first `sink` and the last `recent` frames of a sequence."""

    sink: int
    recent: int
    frame_tokens: int = 16


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files, which are read for each new connection."""

    ca: str | PathLike[str] | None = None
    """Signs the workers' certificates. By default, gRPC's own list is trusted."""
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None
    peer_name: str | None = None
    """The name in the workers' certificates, if it is not the target's host."""


class ChatOptions(TypedDict, total=False):
    """For a prompt of messages."""

    add_generation_prompt: bool
    template_variables: Mapping[str, Any]
    parse_control_tokens: bool
    """Turns text such as "<|im_end|>" in a message into that token. Only for trusted messages."""
    tools: Sequence[Tool]
    tool_choice: str | Mapping[str, Any]
    """One of "auto", "none" and "required", a tool's name, or OpenAI's dict that names one."""
    parallel_tool_calls: bool
    reasoning_effort: str
    continue_final_message: bool


class GenerateOptions(ChatOptions, total=False):
    """What is left out takes the model's own default, from its generation_config.json."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None

    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    stop_token_sequences: Sequence[Sequence[int]]
    ignore_eos: bool

    json_schema: Mapping[str, Any] | HasJsonSchema | str
    regex: str
    choices: Sequence[str]
    grammar: str
    """In EBNF."""
    structural_tag: Mapping[str, Any] | str
    """At most one of these five may be given."""

    n: int
    logprobs: int | None
    keep_special_tokens: bool
    request_id: str
    priority: int
    window: Window | None
