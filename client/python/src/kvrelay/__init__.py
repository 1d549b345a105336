"""A client for kvrelay: generation, sessions and KV state dicts. See docs/python.md."""

from kvrelay.aio import AsyncClient, AsyncInteraction, AsyncSession
from kvrelay.client import Client
from kvrelay.errors import (
    AbortedError,
    AlreadyExistsError,
    BatchError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    KvrelayError,
    NotFoundError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from kvrelay.interaction import Interaction
from kvrelay.launcher import LaunchedClient, launch
from kvrelay.options import ChatOptions, GenerateOptions, Message, Prompt, Tls, Tool, Window
from kvrelay.prefill import save_prefill
from kvrelay.results import (
    CacheStats,
    Choice,
    Completion,
    Logprobs,
    ModelInfo,
    Placement,
    SessionContents,
    SessionInfo,
    SessionList,
    SessionTotals,
    Timing,
    ToolCall,
    Usage,
    join_pieces,
)
from kvrelay.session import Session
from kvrelay.state.carry import carry_positions
from kvrelay.state.state_dict import StateDict, load_state_dict, save_state_dict, to_dense
from kvrelay.state.transformers_cache import (
    from_transformers,
    new_transformers_cache,
    next_inputs,
    to_transformers,
)

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncInteraction",
    "AsyncSession",
    "BatchError",
    "CacheStats",
    "ChatOptions",
    "Choice",
    "Client",
    "Completion",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "GenerateOptions",
    "Interaction",
    "InvalidArgumentError",
    "KvrelayError",
    "LaunchedClient",
    "Logprobs",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "Placement",
    "Prompt",
    "ResourceExhaustedError",
    "Session",
    "SessionContents",
    "SessionInfo",
    "SessionList",
    "SessionTotals",
    "StateDict",
    "Timing",
    "Tls",
    "Tool",
    "ToolCall",
    "UnauthenticatedError",
    "UnavailableError",
    "Usage",
    "Window",
    "carry_positions",
    "from_transformers",
    "join_pieces",
    "launch",
    "load_state_dict",
    "new_transformers_cache",
    "next_inputs",
    "save_prefill",
    "save_state_dict",
    "to_dense",
    "to_transformers",
]
