"""What calls return. The fields are those of proto/kvrelay/v1, which explains them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kvrelay.errors import InvalidArgumentError
from kvrelay.options import DType


@dataclass(frozen=True)
class Logprobs:
    token_id: int
    logprob: float
    top: dict[int, float]
    """From token id to log-probability, likeliest first."""


@dataclass(frozen=True)
class ToolCall:
    """A whole call or, in a stream, a piece of one. Only the first piece has the id and name."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, unless a length limit or a stop cut the call short."""

    def as_dict(self) -> dict[str, Any]:
        """The call as OpenAI's API writes it."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}

    def result(self, content: str) -> dict[str, Any]:
        """The message that answers this call."""
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Choice:
    """A whole choice or, in a stream, what it has gained since its last piece."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """A whole choice as a message, to append to a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    remote_tokens: int
    completion_tokens: int
    kv_bytes_received: int
    kv_bytes_uploaded: int
    shared_pages: int
    fallback: str
    accepted_draft_tokens: int = 0


@dataclass(frozen=True)
class Timing:
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    first_token_ms: float
    total_ms: float
    decode_tokens_per_s: float


@dataclass(frozen=True)
class Completion:
    """An answer, or a piece of one with only the choices that advanced."""

    request_id: str
    choices: list[Choice]
    usage: Usage
    timing: Timing
    seed: int

    @property
    def text(self) -> str:
        """The text of choice 0."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)

    @property
    def token_ids(self) -> list[int]:
        """The token ids of choice 0."""
        return [token for choice in self.choices if choice.index == 0 for token in choice.token_ids]

    @property
    def reasoning(self) -> str:
        """The reasoning of choice 0."""
        return "".join(choice.reasoning for choice in self.choices if choice.index == 0)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of choice 0."""
        return [call for choice in self.choices if choice.index == 0 for call in choice.tool_calls]

    @property
    def message(self) -> dict[str, Any]:
        """Choice 0 of a whole answer as a message, to append to a chat."""
        return self.choices[0].message


def join_pieces(pieces: Iterable[Completion]) -> Completion:
    """The answer that the pieces of a stream add up to."""
    gains: dict[int, list[Choice]] = {}
    last = None
    for last in pieces:
        for choice in last.choices:
            gains.setdefault(choice.index, []).append(choice)
    if last is None:
        raise InvalidArgumentError("there are no pieces to join; a stream can be read only once")
    return replace(last, choices=[_join_choice(gains[index]) for index in sorted(gains)])


def _join_choice(gains: list[Choice]) -> Choice:
    calls: dict[int, list[ToolCall]] = {}
    for gain in gains:
        for call in gain.tool_calls:
            calls.setdefault(call.index, []).append(call)
    return replace(
        gains[-1],
        text="".join(gain.text for gain in gains),
        token_ids=[token for gain in gains for token in gain.token_ids],
        logprobs=[row for gain in gains for row in gain.logprobs],
        reasoning="".join(gain.reasoning for gain in gains),
        tool_calls=[
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in calls.values()
        ],
    )


@dataclass(frozen=True)
class Placement:
    device: str
    first_layer: int
    num_layers: int
    weight_bytes: int
    offloaded: bool


@dataclass(frozen=True)
class ModelInfo:
    model: str
    architecture: str
    num_parameters: int
    vocab_size: int
    max_context: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    hidden_size: int
    eos_token_ids: list[int]
    has_chat_template: bool
    fingerprint: dict[str, str]
    kv_dtype: DType
    numerics_id: str
    version: str
    num_threads: int
    prefill_workers: list[str]
    weight_bytes: int
    load_seconds: float
    placement: list[Placement]
    tool_format: str = ""


@dataclass(frozen=True)
class CacheStats:
    page_size: int
    page_bytes: int
    total_pages: int
    free_pages: int
    cached_pages: int
    in_use_pages: int
    shared_pages: int
    running_requests: int
    waiting_requests: int
    prompt_tokens: int
    cached_tokens: int
    remote_tokens: int
    generated_tokens: int
    kv_bytes_received: int
    handoffs: int
    fallbacks: int
    preemptions: int
    evictions: int


@dataclass(frozen=True)
class SessionInfo:
    id: str
    name: str
    tokens: int
    messages: int
    pages: int
    shared_pages: int
    bytes: int
    residence: Literal["pool", "host", "disk", "tokens"]
    next_position: int
    derived_from_tokens: bool
    ttl_seconds: float
    created_unix_ms: int
    changed_unix_ms: int
    epoch: int
    problem: str
    """Why the worker cannot open it, or empty. Such a session can only be deleted."""
    revision: int
    """The number of changes made to it."""


@dataclass(frozen=True)
class SessionContents:
    token_ids: list[int]
    """-1 stands for an embedding or an unknown id."""
    positions: list[int]
    """One for each token."""
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class SessionTotals:
    sessions: int
    tokens: int
    pages: int
    shared_pages: int
    pool_bytes: int
    spilled_bytes: int


@dataclass(frozen=True)
class SessionList:
    sessions: list[SessionInfo]
    """Oldest first."""
    totals: SessionTotals
    unreachable_workers: list[str]
    """Peers whose sessions are missing from the list, each with the reason."""
