"""Makes gRPC calls, translates their errors, and retries them when their worker has gone."""

import contextlib
import functools
import queue
import re
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import grpc

from kvrelay import errors
from kvrelay._cancellation import CancelScope
from kvrelay._channels import Channels, Link
from kvrelay._proto import Proto, find_method, message_class
from kvrelay.options import Tls

Item = TypeVar("Item")

_ERRORS = {
    "INVALID_ARGUMENT": errors.InvalidArgumentError,
    "NOT_FOUND": errors.NotFoundError,
    "ALREADY_EXISTS": errors.AlreadyExistsError,
    "FAILED_PRECONDITION": errors.FailedPreconditionError,
    "DATA_LOSS": errors.DataLossError,
    "RESOURCE_EXHAUSTED": errors.ResourceExhaustedError,
    "ABORTED": errors.AbortedError,
    "UNAVAILABLE": errors.UnavailableError,
    "DEADLINE_EXCEEDED": errors.DeadlineExceededError,
    "UNAUTHENTICATED": errors.UnauthenticatedError,
}
# gRPC reports a connection that closes under a call as any of these.
_WORKER_GONE = {"UNAVAILABLE", "CANCELLED", "UNKNOWN"}
_NEVER_REACHED = re.compile("failed to connect|resolution failed|errors? resolving")
_MAX_PAUSE = 0.4
# A try that ran for this many seconds was probably under way, even if it had nothing to show yet.
_LONG_TRY = 1
_MAX_LONG_TRIES = 3
# A worker names its process in this trailer of every reply.
_WORKER_ID_TRAILER = "kvrelay-worker-id"
# The most connections and seconds that a transfer spends on finding its worker behind a balancer.
_MAX_DIALS = 64
_MAX_DIAL_TIME = 10


def _translate(error: Any) -> errors.KvrelayError:
    code = error.code().name
    if code not in _ERRORS:
        return errors.KvrelayError(f"{code}: {error.details()}")
    translated = _ERRORS[code](error.details())
    if hint := dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms"):
        translated.retry_after = int(hint) / 1000
    return translated


class Connection:
    """The settings and channels that a client's calls share. Thread-safe; connects lazily."""

    def __init__(
        self,
        target: str,
        timeout: float | None,
        retry_timeout: float = 0,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        self.channels = Channels(target, Tls() if tls is True else tls or None)
        self.timeout = timeout
        self.retry_timeout = retry_timeout
        self.metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self.has_been_reached = False
        self.inference = Service(self, "InferenceService")
        self.sessions = Service(self, "SessionService")
        self.prefill = Service(self, "PrefillService")

    def close(self) -> None:
        self.channels.close()


class _Tries:
    """The retry state of one call, which gives up after the retry timeout without progress."""

    def __init__(self, connection: Connection, service: str, method: str) -> None:
        self._connection = connection
        self._path = f"/kvrelay.v1.{service}/{method}"
        self._method = find_method(service, method)
        self.request_class = message_class(self._method.input_type.name)
        self._metadata = [*connection.metadata, ("idempotency-key", secrets.token_hex(8))]
        timeout = connection.timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._give_up: float | None = None
        self._pause = 0.0
        self._num_long_tries = 0
        self.num_failed = 0
        self.is_final = False

    def start(self, link: Link, arity: str, request: Any) -> Any:
        start = getattr(link.channel, arity)(
            self._path,
            request_serializer=self.request_class.SerializeToString,
            response_deserializer=message_class(self._method.output_type.name).FromString,
        )
        options = {"timeout": self._time_left(), "metadata": self._metadata}
        if (scope := CancelScope.current()) is None:
            return start(request, **options)

        has_one_reply = arity.endswith("unary")
        call = (start.future if has_one_reply else start)(request, **options)

        def cancel() -> None:
            self.is_final = True
            call.cancel()

        forget = scope.watch(cancel)
        if not call.add_callback(forget):
            forget()
        return call.result() if has_one_reply else call

    @contextlib.contextmanager
    def link_for(self, shared: Link) -> Iterator[Link]:
        """Gives the link to use for one try, which is `shared` unless the call moves a file.

        A file would hold up the other calls and the keepalive pings of the shared connection, so it
        gets its own. Behind a balancer that may lead to another worker, so this dials until it
        reaches the same one, and uses the shared connection only if it cannot.
        """
        if self._method.name not in ("ExportSessions", "ImportSessions"):
            yield shared
            return
        wanted = self._ask_worker_id(shared, self._time_left())
        give_up = min(time.monotonic() + _MAX_DIAL_TIME, self._deadline or float("inf"))
        chosen = shared
        with contextlib.ExitStack() as stack:
            # Misses stay open meanwhile, or a least-connections balancer would repeat its choice.
            dialled: list[Link] = []
            while chosen is shared and len(dialled) < _MAX_DIALS and time.monotonic() < give_up:
                own = stack.enter_context(self._connection.channels.open_for_transfer(shared.index))
                dialled.append(own)
                with contextlib.suppress(grpc.RpcError):
                    if self._ask_worker_id(own, give_up - time.monotonic()) == wanted:
                        chosen = own
            for link in dialled:
                if link is not chosen:
                    link.channel.close()
            yield chosen

    def _ask_worker_id(self, link: Link, timeout: float | None) -> str | None:
        ask = link.channel.unary_unary("/kvrelay.v1.InferenceService/GetModelInfo")
        _, call = ask.with_call(b"", timeout=timeout, metadata=self._connection.metadata)
        self._connection.has_been_reached = True
        return dict(call.trailing_metadata()).get(_WORKER_ID_TRAILER)

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def note_progress(self) -> None:
        self._connection.has_been_reached = True
        self._give_up = None

    @contextlib.contextmanager
    def next(self) -> Iterator[Link]:
        """Gives the shared link for one try, and swallows a failure that is worth another."""
        channels = self._connection.channels
        start = time.monotonic()
        try:
            with channels.use() as link:
                yield link
        except grpc.RpcError as error:
            failure = _translate(error)
            # A refusal for overload is raised at once, unless the call has already failed over.
            is_transient = error.code().name in _WORKER_GONE or (
                self.num_failed > 0 and failure.retry_after is not None
            )
            self.num_failed += 1
            if not _NEVER_REACHED.search(str(failure)):
                self._connection.has_been_reached = True
                if time.monotonic() - start > _LONG_TRY and self._num_long_tries < _MAX_LONG_TRIES:
                    self._num_long_tries += 1
                    self.note_progress()
            if not is_transient or self.is_final or channels.is_closed:
                raise failure from None
            if not self._wait():
                if error.code().name not in _ERRORS:
                    failure = errors.UnavailableError(f"the worker broke the call off: {failure}")
                raise failure from None
            channels.fail_over(link)
        else:
            self.note_progress()

    def _wait(self) -> bool:
        connection = self._connection
        if not connection.has_been_reached:  # a wrong address should not take long to show
            return self.num_failed < len(connection.channels.targets)
        now = time.monotonic()
        if self._give_up is None:
            self._give_up = min(now + connection.retry_timeout, self._deadline or float("inf"))
            self._pause = 0
        if now + self._pause >= self._give_up:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.01, _MAX_PAUSE)
        return True


class Conversation:
    """A call that streams both ways. It can fail over only before its first answer arrives."""

    def __init__(self, tries: _Tries, opening: dict[str, Any]) -> None:
        self._tries = tries
        self._sent: list[Proto | None] = [tries.request_class(**opening)]  # None ends the stream.
        self._outbox: queue.SimpleQueue[Proto | None] = queue.SimpleQueue()
        self._call: Any = None
        self._answers = self._converse()
        next(self._answers)

    def send(self, **fields: Any) -> None:
        self._post(self._tries.request_class(**fields))

    def receive(self) -> Proto | None:
        """Returns the next message, or None once the call has ended without an error."""
        return next(self._answers, None)

    def end_sending(self) -> None:
        self._post(None)

    def cancel(self) -> None:
        self._tries.is_final = True
        self._call.cancel()
        self.end_sending()

    def _post(self, message: Proto | None) -> None:
        self._outbox.put(message)
        if not self._tries.is_final:
            self._sent.append(message)

    def _converse(self) -> Generator[Proto | None, None, None]:
        """Yields None when the first try has started, and then the answers."""
        while True:
            with self._tries.next() as link:
                outbox = self._outbox = queue.SimpleQueue()
                for message in self._sent:
                    outbox.put(message)
                self._call = self._tries.start(link, "stream_stream", iter(outbox.get, None))
                self._call.add_callback(functools.partial(outbox.put, None))  # frees gRPC's sender
                if self._tries.num_failed == 0:
                    yield None
                for answer in self._call:
                    self._tries.is_final = True
                    yield answer
                return


class Service:
    """Calls the methods of one service by name. A field whose value is None is left unset."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._tries = functools.partial(_Tries, connection, name)

    def call(self, method: str, /, **fields: Any) -> Proto:
        tries = self._tries(method)
        request = tries.request_class(**fields)
        while True:
            try:
                with tries.next() as link:
                    return tries.start(link, "unary_unary", request)
            except errors.NotFoundError:
                if method != "DeleteSession" or tries.num_failed == 1:
                    raise
                return None  # an earlier try may have deleted it

    def download(
        self,
        method: str,
        read: Callable[[Proto, Iterator[Proto]], Iterable[Item]],
        /,
        **fields: Any,
    ) -> Generator[Item, None, None]:
        """Yields what `read(request, messages)` does. Closing the generator cancels the call.

        Each try calls `read` again. To resume instead of starting over, `read` updates the request.
        """
        tries = self._tries(method)
        request = tries.request_class(**fields)
        while True:
            with tries.next() as shared, tries.link_for(shared) as link:
                call = tries.start(link, "unary_stream", request)
                try:
                    for item in read(request, call):
                        tries.note_progress()
                        yield item
                finally:
                    call.cancel()
                return

    def upload(self, method: str, requests: Callable[[], Iterable[dict[str, Any]]]) -> Proto:
        """If `requests` raises, the stream ends early and that exception is raised here."""
        tries = self._tries(method)
        failures: list[Exception] = []

        def messages() -> Iterator[Proto]:
            try:
                yield from (tries.request_class(**fields) for fields in requests())
            except Exception as failure:  # gRPC would only log it
                failures.append(failure)

        try:
            while True:
                with tries.next() as shared, tries.link_for(shared) as link:
                    return tries.start(link, "stream_unary", messages())
        except errors.KvrelayError:
            if failures:
                raise failures[0] from None
            raise

    def converse(self, method: str, /, **opening: Any) -> Conversation:
        return Conversation(self._tries(method), opening)
