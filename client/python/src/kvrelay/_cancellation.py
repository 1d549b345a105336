"""Lets one thread cancel the blocking calls that others are making."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_current: contextvars.ContextVar["CancelScope | None"] = contextvars.ContextVar(
    "scope", default=None
)


class CancelScope:
    """Thread-safe. Once it is cancelled, so is every call that was or will be started in it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Reentrant, as the garbage collector may end a call here.
        self._cancels: set[Callable[[], object]] = set()
        self.is_cancelled = False

    @staticmethod
    def current() -> "CancelScope | None":
        return _current.get()

    def run(self, function: Callable[[], Result]) -> Result:
        """Runs `function` on this thread, in this scope."""
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)

    def watch(self, cancel: Callable[[], object]) -> Callable[[], None]:
        """Has `cancel` called with the scope's own. Returns a function that undoes this."""
        with self._lock:
            self._cancels.add(cancel)
            is_late = self.is_cancelled
        if is_late:
            cancel()

        def forget() -> None:
            with self._lock:
                self._cancels.discard(cancel)

        return forget

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            cancels = self._cancels.copy()
        for cancel in cancels:
            cancel()
