"""A channel to one worker, whose calls take and give messages and raise our errors."""

import contextlib
import queue
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import grpc

from kvrelay import errors
from kvrelay._proto import Proto, find_method, message_class

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy in the environment is meant for the internet
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 800),
    # Pings end the calls of a worker that has vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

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
}


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code = error.code().name
        if code in _ERRORS:
            raise _ERRORS[code](error.details()) from None
        raise errors.KvrelayError(f"{code}: {error.details()}") from None


class Conversation:
    """A call that streams both ways."""

    def __init__(self, start: Any, request_class: Any, timeout: float | None) -> None:
        outbox: queue.SimpleQueue[Proto] = queue.SimpleQueue()
        self._outbox = outbox
        self._request_class = request_class
        self._call = start(iter(outbox.get, None), timeout=timeout)
        self._call.add_callback(lambda: outbox.put(None))  # frees gRPC's sending thread

    def send(self, **fields: Any) -> None:
        self._outbox.put(self._request_class(**fields))

    def receive(self) -> Proto | None:
        """None once the call has ended well."""
        with _translating_errors():
            return next(self._call, None)

    def end_sending(self) -> None:
        self._outbox.put(None)

    def cancel(self) -> None:
        self._call.cancel()
        self.end_sending()


class Service:
    """Calls the methods of one service by name. A field whose value is None is left unset."""

    def __init__(self, channel: Any, name: str, timeout: float | None) -> None:
        self._channel = channel
        self._name = name
        self._timeout = timeout

    def call(self, method: str, /, **fields: Any) -> Proto:
        start, request_class = self._bind(method, self._channel.unary_unary)
        with _translating_errors():
            return start(request_class(**fields), timeout=self._timeout)

    def download(self, method: str, /, **fields: Any) -> Generator[Proto, None, None]:
        """Closing the result cancels the call."""
        start, request_class = self._bind(method, self._channel.unary_stream)
        call = start(request_class(**fields), timeout=self._timeout)
        try:
            with _translating_errors():
                yield from call
        finally:
            call.cancel()

    def upload(self, method: str, requests: Iterable[dict[str, Any]]) -> Proto:
        """If `requests` raises, the stream ends early and that exception is raised here."""
        start, request_class = self._bind(method, self._channel.stream_unary)
        failures: list[Exception] = []

        def messages() -> Iterator[Proto]:
            try:
                yield from (request_class(**fields) for fields in requests)
            except Exception as failure:  # gRPC would only log it
                failures.append(failure)

        try:
            with _translating_errors():
                return start(messages(), timeout=self._timeout)
        except errors.KvrelayError:
            if failures:
                raise failures[0] from None
            raise

    def converse(self, method: str) -> Conversation:
        return Conversation(*self._bind(method, self._channel.stream_stream), self._timeout)

    def _bind(self, name: str, arity: Any) -> tuple[Any, Any]:
        method = find_method(self._name, name)
        request_class = message_class(method.input_type.name)
        start = arity(
            f"/kvrelay.v1.{self._name}/{name}",
            request_serializer=request_class.SerializeToString,
            response_deserializer=message_class(method.output_type.name).FromString,
        )
        return start, request_class


class Connection:
    """Thread-safe. It connects at the first call."""

    def __init__(self, target: str, timeout: float | None) -> None:
        self._channel = grpc.insecure_channel(target, _OPTIONS)
        self.inference = Service(self._channel, "InferenceService", timeout)
        self.sessions = Service(self._channel, "SessionService", timeout)
        self.prefill = Service(self._channel, "PrefillService", timeout)

    def close(self) -> None:
        self._channel.close()
