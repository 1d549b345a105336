"""The client of a decode worker."""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from kvrelay._batch import run_batch
from kvrelay._connection import Connection
from kvrelay._replies import completion, convert, stream
from kvrelay._requests import as_list, generate_fields, prompt_fields
from kvrelay.errors import NotFoundError
from kvrelay.interaction import Interaction
from kvrelay.options import Array, ChatOptions, DType, GenerateOptions, Message, Prompt, Tls
from kvrelay.results import (
    CacheStats,
    Completion,
    ModelInfo,
    Placement,
    SessionInfo,
    SessionList,
    SessionTotals,
)
from kvrelay.session import Session
from kvrelay.state import transfer
from kvrelay.state.safetensors import StrPath

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client:
    """Talks to a decode worker of `target`, which may be a comma list. Thread-safe.

    `timeout` is the most seconds that any one call, streams included, may take. When its worker
    goes, a call tries the targets for `retry_timeout` seconds, and a stream resumes.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:7100",
        *,
        timeout: float | None = None,
        retry_timeout: float = 10,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        self._connection = Connection(target, timeout, retry_timeout, api_key, tls)
        self._inference = self._connection.inference
        self._sessions = self._connection.sessions

    def close(self) -> None:
        """Cancels the open calls. Sessions stay on the worker."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        return completion(self._inference.call("Generate", **generate_fields(prompt, options)))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 256,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """An answer for each prompt, in their order, with up to `concurrency` in progress.

        If any fails, the others still run, and a BatchError then holds all the results.
        """
        if isinstance(prompts, str | Mapping):
            raise TypeError("prompts is a list, with a prompt for each answer")
        requests = [functools.partial(self.generate, prompt, **options) for prompt in prompts]
        return run_batch(requests, concurrency)

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generator[Completion, None, None]:
        """The answer in pieces. Closing or dropping the generator cancels the request."""
        return stream(self._inference, generate_fields(prompt, options))

    def interact(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Interaction:
        return Interaction(self._inference, generate_fields(prompt, options))

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_special_tokens: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """Returns token ids. By default they are those that `generate` would use."""
        fields = prompt_fields(prompt, options)
        reply = self._inference.call("Tokenize", add_special_tokens=add_special_tokens, **fields)
        return list(reply.token_ids)

    def detokenize(
        self, token_ids: Sequence[int] | Array, *, skip_special_tokens: bool = False
    ) -> str:
        reply = self._inference.call(
            "Detokenize", token_ids=as_list(token_ids), skip_special_tokens=skip_special_tokens
        )
        return str(reply.text)

    def embed(self, prompt: str | Sequence[int] | Array) -> npt.NDArray[np.float32]:
        """The input embeddings [tokens, hidden_size] of text or token ids."""
        embeddings = self._inference.call("Embed", **prompt_fields(prompt, {})).embeddings
        values = np.array(embeddings.values, dtype=np.float32)
        return values.reshape(-1, embeddings.hidden_size)

    def model_info(self) -> ModelInfo:
        info = self._inference.call("GetModelInfo")
        return convert(ModelInfo, info, placement=[convert(Placement, p) for p in info.placement])

    def cache_stats(self) -> CacheStats:
        return convert(CacheStats, self._inference.call("GetCacheStats"))

    def create_session(self, name: str = "", *, ttl_seconds: float | None = None) -> Session:
        reply = self._sessions.call("CreateSession", name=name, ttl_seconds=ttl_seconds)
        return self.session(reply.session.id)

    def session(self, session_id: str) -> Session:
        """A handle for an id. The worker is not asked whether it exists."""
        return Session(self._connection, session_id)

    def find_session(self, name: str) -> Session:
        found = self._sessions.call("ListSessions", name=name).sessions if name else []
        if not found:
            raise NotFoundError(f"no session is named {name!r}")
        return self.session(found[0].id)

    def list_sessions(self) -> SessionList:
        reply = self._sessions.call("ListSessions")
        sessions = [convert(SessionInfo, session) for session in reply.sessions]
        totals = convert(SessionTotals, reply.totals)
        return SessionList(sessions, totals, list(reply.unreachable_workers))

    def export_sessions(
        self,
        sessions: Sequence[Session],
        path: StrPath,
        *,
        dense: bool = False,
        page_size: int | None = None,
        dtype: DType | None = None,
    ) -> None:
        """Streams the sessions into one file, which appears whole or not at all."""
        ids = [session.id for session in sessions]
        transfer.export_file(self._sessions, ids, path, dense, page_size, dtype)

    def import_sessions(
        self,
        path: StrPath,
        names: Sequence[str] = (),
        *,
        trust_geometry: bool = False,
        ttl_seconds: float | None = None,
    ) -> list[Session]:
        """Creates a session for each sequence in the file.

        A file without a fingerprint needs `trust_geometry`.
        """
        if isinstance(names, str):
            raise TypeError("names is a list, with a name for each sequence")
        sessions = transfer.import_file(
            self._sessions,
            path,
            names=list(names),
            trust_geometry=trust_geometry,
            ttl_seconds=ttl_seconds,
        )
        return [self.session(session.id) for session in sessions]
