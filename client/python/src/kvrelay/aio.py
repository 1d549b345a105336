"""The client for asyncio.

Each call runs the blocking client's method on a thread, so retries and resuming are the same in
both. Cancelling a task cancels its request on the worker.
"""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from kvrelay._cancellation import CancelScope
from kvrelay.client import Client
from kvrelay.interaction import Interaction
from kvrelay.options import DType, Tls
from kvrelay.results import Completion
from kvrelay.session import Session
from kvrelay.state.safetensors import StrPath

if TYPE_CHECKING:
    from typing_extensions import Self

Blocking = TypeVar("Blocking")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


@functools.cache
def _threads_of(_process_id: int) -> ThreadPoolExecutor:
    """A forked child needs a pool of its own. asyncio's would allow only a few calls at once."""
    return ThreadPoolExecutor(4096, "kvrelay-aio")  # Threads start only as calls need them.


async def _run(function: Callable[[], Result], scope: CancelScope | None = None) -> Result:
    scope = scope or CancelScope()
    try:
        return await asyncio.wrap_future(_threads_of(os.getpid()).submit(scope.run, function))
    except asyncio.CancelledError:
        scope.cancel()
        raise


async def _read(pieces: Iterable[Completion], scope: CancelScope) -> AsyncIterator[Completion]:
    take = functools.partial(next, iter(pieces), None)
    while (piece := await _run(take, scope)) is not None:
        yield piece


class _Wrapper(Generic[Blocking]):
    def __init__(self, blocking: Blocking) -> None:
        self._blocking = blocking

    def _scope(self) -> CancelScope:
        """The scope of the next call."""
        return CancelScope()


# The next four turn a method of a blocking class into one of its wrapper.


def _awaitable(
    method: Callable[Concatenate[Blocking, Arguments], Result],
) -> Callable[Concatenate[_Wrapper[Blocking], Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(method)
    async def call(
        self: _Wrapper[Blocking], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await _run(lambda: method(self._blocking, *args, **kwargs), self._scope())

    return call


def _giving_session(
    method: Callable[Concatenate[Blocking, Arguments], Session],
) -> Callable[Concatenate[_Wrapper[Blocking], Arguments], Coroutine[Any, Any, AsyncSession]]:
    @functools.wraps(method)
    async def call(
        self: _Wrapper[Blocking], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncSession:
        return AsyncSession(await _run(lambda: method(self._blocking, *args, **kwargs)))

    return call


def _streaming(
    method: Callable[Concatenate[Blocking, Arguments], Iterable[Completion]],
) -> Callable[Concatenate[_Wrapper[Blocking], Arguments], AsyncGenerator[Completion, None]]:
    @functools.wraps(method)
    async def call(
        self: _Wrapper[Blocking], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncGenerator[Completion, None]:
        scope = CancelScope()
        try:
            async for piece in _read(method(self._blocking, *args, **kwargs), scope):
                yield piece
        finally:
            scope.cancel()

    return call


def _interacting(
    method: Callable[Concatenate[Blocking, Arguments], Interaction],
) -> Callable[Concatenate[_Wrapper[Blocking], Arguments], AsyncInteraction]:
    @functools.wraps(method)
    def call(
        self: _Wrapper[Blocking], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncInteraction:
        return AsyncInteraction(method(self._blocking, *args, **kwargs))

    return call


class AsyncInteraction(_Wrapper[Interaction]):
    """An Interaction for `async with` and `async for`. Cancelling any of its calls cancels it."""

    until = _awaitable(Interaction.until)
    inject = _awaitable(Interaction.inject)
    finish = _awaitable(Interaction.finish)

    @property
    def text(self) -> str:
        return self._blocking.text

    @property
    def token_ids(self) -> list[int]:
        return self._blocking.token_ids

    def cancel(self) -> None:
        self._blocking.cancel()

    def __aiter__(self) -> AsyncIterator[Completion]:
        return _read(self._blocking, self._scope())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exception_class: type[BaseException] | None, *rest: object) -> None:
        await _run(lambda: self._blocking.__exit__(exception_class), self._scope())

    def _scope(self) -> CancelScope:
        scope = CancelScope()
        scope.watch(self.cancel)
        return scope


class AsyncSession(_Wrapper[Session]):
    """A Session whose methods are awaited. An `async with` block deletes it."""

    generate = _awaitable(Session.generate)
    stream = _streaming(Session.stream)
    interact = _interacting(Session.interact)
    append = _awaitable(Session.append)
    add_turn = _awaitable(Session.add_turn)
    fork = _giving_session(Session.fork)
    pop = _awaitable(Session.pop)
    truncate = _awaitable(Session.truncate)
    remove = _awaitable(Session.remove)
    gather = _awaitable(Session.gather)
    window = _awaitable(Session.window)
    clear = _awaitable(Session.clear)
    set_ttl = _awaitable(Session.set_ttl)
    delete = _awaitable(Session.delete)
    info = _awaitable(Session.info)
    contents = _awaitable(Session.contents)
    save = _awaitable(Session.save)
    load = _awaitable(Session.load)

    @property
    def id(self) -> str:
        return self._blocking.id

    def __repr__(self) -> str:
        return f"AsyncSession({self.id!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _run(self._blocking.__exit__)


class AsyncClient(_Wrapper[Client]):
    """A Client whose methods are awaited, and whose streams are read with `async for`."""

    generate = _awaitable(Client.generate)
    generate_batch = _awaitable(Client.generate_batch)
    stream = _streaming(Client.stream)
    interact = _interacting(Client.interact)
    tokenize = _awaitable(Client.tokenize)
    detokenize = _awaitable(Client.detokenize)
    embed = _awaitable(Client.embed)
    model_info = _awaitable(Client.model_info)
    cache_stats = _awaitable(Client.cache_stats)
    create_session = _giving_session(Client.create_session)
    find_session = _giving_session(Client.find_session)
    list_sessions = _awaitable(Client.list_sessions)
    close = _awaitable(Client.close)

    def __init__(
        self,
        target: str = "127.0.0.1:7100",
        *,
        timeout: float | None = None,
        retry_timeout: float = 10,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        super().__init__(
            Client(target, timeout=timeout, retry_timeout=retry_timeout, api_key=api_key, tls=tls)
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def session(self, session_id: str) -> AsyncSession:
        return AsyncSession(self._blocking.session(session_id))

    async def export_sessions(
        self,
        sessions: Sequence[AsyncSession],
        path: StrPath,
        *,
        dense: bool = False,
        page_size: int | None = None,
        dtype: DType | None = None,
    ) -> None:
        client, own = self._blocking, [session._blocking for session in sessions]
        await _run(
            lambda: client.export_sessions(own, path, dense=dense, page_size=page_size, dtype=dtype)
        )

    async def import_sessions(
        self,
        path: StrPath,
        names: Sequence[str] = (),
        *,
        trust_geometry: bool = False,
        ttl_seconds: float | None = None,
    ) -> list[AsyncSession]:
        sessions = await _run(
            lambda: self._blocking.import_sessions(
                path, names, trust_geometry=trust_geometry, ttl_seconds=ttl_seconds
            )
        )
        return [AsyncSession(session) for session in sessions]
