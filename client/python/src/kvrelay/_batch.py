"""Runs many requests at once, and keeps the results of those that succeed."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

from kvrelay._cancellation import CancelScope
from kvrelay.errors import (
    BatchError,
    InvalidArgumentError,
    KvrelayError,
    UnauthenticatedError,
    UnavailableError,
)
from kvrelay.results import Completion


def run_batch(requests: Sequence[Callable[[], Completion]], concurrency: int) -> list[Completion]:
    if concurrency < 1:
        raise InvalidArgumentError(f"concurrency is {concurrency}, but must be at least 1")
    hopeless: list[KvrelayError] = []  # Errors that every later request would meet too.

    def attempt(request: Callable[[], Completion]) -> Completion | KvrelayError:
        if scope.is_cancelled:
            raise CancelledError
        if hopeless:
            return hopeless[0]
        try:
            return scope.run(request)
        except KvrelayError as error:
            if isinstance(error, UnavailableError | UnauthenticatedError):
                hopeless.append(error)
            return error
        except (TypeError, ValueError) as error:  # The prompt could not be put into a request.
            return InvalidArgumentError(str(error))

    scope = CancelScope()
    forget = (CancelScope.current() or CancelScope()).watch(scope.cancel)
    pool = ThreadPoolExecutor(concurrency, "kvrelay-batch")
    try:
        results = list(pool.map(attempt, requests))
    finally:  # After a KeyboardInterrupt, for example, nothing goes on running.
        scope.cancel()
        pool.shutdown(wait=False, cancel_futures=True)
        forget()
    completions = [result for result in results if isinstance(result, Completion)]
    if len(completions) < len(results):
        raise BatchError(results)
    return completions
