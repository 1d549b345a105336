"""A sequence that a decode worker keeps. docs/sessions.md describes each operation."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvrelay._chat import message_dict
from kvrelay._connection import Connection
from kvrelay._proto import enum_value
from kvrelay._replies import completion, convert, stream
from kvrelay._requests import as_list, generate_fields, prompt_fields, window_fields
from kvrelay.errors import InvalidArgumentError, NotFoundError
from kvrelay.interaction import Interaction
from kvrelay.options import Array, ChatOptions, DType, GenerateOptions, PositionMode, Prompt, Window
from kvrelay.results import Completion, SessionContents, SessionInfo, Usage
from kvrelay.state import transfer
from kvrelay.state.safetensors import StrPath

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Session:
    """A handle, from a Client. The session outlives it, unless a `with` block deletes it.

    A turn adds its prompt to the session. With `resend`, the prompt is the whole sequence, and the
    session keeps the prefix that the two have in common. A turn without a prompt continues the
    sequence. A call that fails changes nothing.
    """

    def __init__(self, connection: Connection, session_id: str) -> None:
        if not session_id:  # a turn would run outside any session
            raise InvalidArgumentError("a session's id cannot be empty")
        self._connection = connection
        self.id = session_id

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(NotFoundError):  # it was deleted, or has expired
            self.delete()

    def generate(
        self,
        prompt: Prompt | None = None,
        *,
        resend: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        fields = self._turn(prompt, resend, options)
        return completion(self._connection.inference.call("Generate", **fields))

    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        resend: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Completion, None, None]:
        """Closing or dropping the generator cancels the turn, unless the worker has finished it."""
        return stream(self._connection.inference, self._turn(prompt, resend, options))

    def interact(
        self,
        prompt: Prompt | None = None,
        *,
        resend: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Interaction:
        return Interaction(self._connection.inference, self._turn(prompt, resend, options))

    def append(
        self,
        prompt: Prompt,
        *,
        resend: bool = False,
        window: Window | None = None,
        **options: Unpack[ChatOptions],
    ) -> Usage:
        """Adds a prompt to the session, without generating."""
        fields = prompt_fields(prompt, options)
        reply = self._call("AppendToSession", resend=resend, window=window_fields(window), **fields)
        return convert(Usage, reply.usage)

    def add_turn(self, user: str, assistant: str) -> Usage:
        """Appends a question and its finished answer."""
        return self.append(
            [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]
        )

    def fork(
        self, name: str = "", *, length: int | None = None, ttl_seconds: float | None = None
    ) -> Session:
        """A new session that shares the KV of the first `length` tokens, by default all."""
        reply = self._call("ForkSession", name=name, length=length, ttl_seconds=ttl_seconds)
        return Session(self._connection, reply.session.id)

    def pop(self, num_tokens: int = 1) -> SessionInfo:
        return self._edit(pop=num_tokens)

    def truncate(self, length: int) -> SessionInfo:
        return self._edit(truncate=length)

    def remove(self, start: int, stop: int, *, positions: PositionMode = "keep") -> SessionInfo:
        """Drops the tokens [start, stop)."""
        return self._edit(positions, remove={"start": start, "stop": stop})

    def gather(
        self, indices: Sequence[int] | Array, *, offset: int = 0, positions: PositionMode = "keep"
    ) -> SessionInfo:
        """Keeps the first `offset` tokens, then those at `indices`, which count from the first."""
        return self._edit(positions, gather={"indices": as_list(indices), "offset": offset})

    def window(
        self, sink: int, recent: int, frame_tokens: int = 16, *, positions: PositionMode = "keep"
    ) -> SessionInfo:
        """Keeps the first `sink` frames and the last `recent`."""
        return self._edit(positions, window=window_fields(Window(sink, recent, frame_tokens)))

    def clear(self) -> SessionInfo:
        return self._edit(clear={})

    def set_ttl(self, seconds: float) -> SessionInfo:
        """Has the session deleted this long after its last change. 0 means never."""
        return self._edit(ttl_seconds=seconds)

    def delete(self) -> None:
        self._call("DeleteSession")

    def info(self) -> SessionInfo:
        return convert(SessionInfo, self._call("GetSession").session)

    def contents(self) -> SessionContents:
        reply = self._call("GetSession", with_contents=True)
        return SessionContents(
            token_ids=list(reply.token_ids),
            positions=[run.first + i for run in reply.positions for i in range(run.count)],
            messages=[message_dict(message) for message in reply.messages],
        )

    def save(
        self,
        path: StrPath,
        *,
        dense: bool = False,
        page_size: int | None = None,
        dtype: DType | None = None,
    ) -> None:
        """Exports it to a file, which appears whole or not at all."""
        transfer.export_file(self._connection.sessions, [self.id], path, dense, page_size, dtype)

    def load(
        self, path: StrPath, *, replace: bool = False, trust_geometry: bool = False
    ) -> SessionInfo:
        """Fills it from a file of one sequence. Unless it is empty, that needs `replace`."""
        (session,) = transfer.import_file(
            self._connection.sessions,
            path,
            session_id=self.id,
            replace=replace,
            trust_geometry=trust_geometry,
        )
        return convert(SessionInfo, session)

    def _turn(
        self, prompt: Prompt | None, resend: bool, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {**generate_fields(prompt, options), "session_id": self.id, "resend": resend}

    def _edit(self, positions: PositionMode | None = None, **edit: Any) -> SessionInfo:
        mode = None if positions is None else enum_value("PositionMode", positions)
        return convert(SessionInfo, self._call("EditSession", positions=mode, **edit).session)

    def _call(self, method: str, **fields: Any) -> Any:
        return self._connection.sessions.call(method, session_id=self.id, **fields)
