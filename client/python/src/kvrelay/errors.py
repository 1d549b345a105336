"""What a call or a file can fail with. The classes follow gRPC's status codes."""

from typing import Any


class KvrelayError(Exception):
    """The base class, also raised for a status without a class. `str()` is the message."""

    retry_after: float | None = None
    """Seconds after which an overloaded worker suggests another try."""


class InvalidArgumentError(KvrelayError, ValueError):
    """A field is out of range, or a state dict is of another format or contradicts itself."""


class NotFoundError(KvrelayError, LookupError):
    """There is no such session."""


class AlreadyExistsError(KvrelayError):
    """The session's name is taken, or a turn whose reply was lost has taken effect."""


class FailedPreconditionError(KvrelayError):
    """The model cannot do it, or a state dict belongs to another model or a later version."""


class DataLossError(KvrelayError):
    """A state dict is truncated or fails a checksum."""


class ResourceExhaustedError(KvrelayError):
    """The worker has no room, or a message is too large."""


class UnauthenticatedError(KvrelayError, PermissionError):
    """The worker needs an API key, and the call had none that it accepts."""


class AbortedError(KvrelayError):
    """Another change kept the session busy for too long."""


class UnavailableError(KvrelayError, ConnectionError):
    """No worker can be reached, or the one that has the session is unreachable."""


class DeadlineExceededError(KvrelayError, TimeoutError):
    """The call took longer than the client's `timeout`."""


class BatchError(KvrelayError):
    """Some prompts of a batch failed. `results` has a Completion or an error for each prompt."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        failed = [i for i, result in enumerate(self.results) if isinstance(result, KvrelayError)]
        first = f"prompt {failed[0]}: {self.results[failed[0]]}"
        return f"{len(failed)} of {len(self.results)} prompts failed; the first is {first}"
