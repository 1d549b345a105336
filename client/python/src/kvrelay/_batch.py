"""Runs many requests at once, and keeps the results of those that succeed."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

from kvrelay._cancellation import CancelScope
from kvrelay.errors import (
    BatchError,
    InvalidArgumentError,
    KvrelayError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from kvrelay.results import Completion


class _Throttle:
    """Runs fewer requests at once for each that an overloaded worker refuses, down to one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._slots = threading.Semaphore(limit)
        self._lock = threading.Lock()

    def run(self, request: Callable[[], Completion]) -> Completion:
        while True:
            self._slots.acquire()
            keeps_slot = True
            try:
                return request()
            except ResourceExhaustedError as error:
                with self._lock:
                    if error.retry_after is None or self._limit == 1:
                        raise
                    self._limit -= 1
                keeps_slot = False
            finally:
                if keeps_slot:
                    self._slots.release()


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
            return throttle.run(lambda: scope.run(request))
        except KvrelayError as error:
            if isinstance(error, UnavailableError | UnauthenticatedError):
                hopeless.append(error)
            return error
        except (TypeError, ValueError) as error:  # The prompt could not be put into a request.
            return InvalidArgumentError(str(error))

    throttle = _Throttle(min(concurrency, len(requests)))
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
