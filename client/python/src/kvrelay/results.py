"""What calls return. The fields are those of proto/kvrelay/v1, which explains them."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.options import DType


@dataclass(frozen=True)
class Logprobs:
    token_id: int
    logprob: float
    top: dict[int, float]
    """From token id to log-probability, likeliest first."""


@dataclass(frozen=True)
class Choice:
    """A whole choice or, in a stream, what it has gained since its last piece."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    finish_reason: Literal["stop", "length"] | None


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


@dataclass(frozen=True)
class SessionContents:
    token_ids: list[int]
    """-1 stands for an embedding or an unknown id."""
    positions: list[int]
    """One for each token."""
    messages: list[dict[str, str]]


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
