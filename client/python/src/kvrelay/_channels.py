"""A client's gRPC channels: one that its calls share, and one for each file transfer."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from kvrelay.errors import InvalidArgumentError, KvrelayError
from kvrelay.options import Tls

# Each new channel to a name of many workers tries them in another order.
_SHUFFLED = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy in the environment is meant for the internet
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config", json.dumps(_SHUFFLED)),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 800),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time to connect
    # Pings end the calls of a worker that has vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CALL_OPTIONS = [("grpc.keepalive_timeout_ms", 10_000), ("grpc.http2.ping_timeout_ms", 10_000)]
_TRANSFER_OPTIONS = [
    # On a slow link, the answer to a ping waits behind megabytes of a file.
    ("grpc.keepalive_timeout_ms", 300_000),
    ("grpc.http2.ping_timeout_ms", 300_000),
    # A large flow-control window reopens so seldom there that the worker takes it for a stall.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
]


@dataclass
class Link:
    """A channel, which holds one connection at a time."""

    index: int  # of its target in Channels.targets
    channel: Any
    num_calls: int = 0


class Channels:
    """Thread-safe. A channel connects at its first call."""

    def __init__(self, target: str, tls: Tls | None) -> None:
        self.targets = [each.strip() for each in target.split(",")]
        if not all(self.targets):
            raise InvalidArgumentError(f"{target!r} is not HOST:PORT, or a comma list of them")
        self.is_closed = False
        self._tls = tls
        self._lock = threading.RLock()  # Reentrant, as the garbage collector may end a call here.
        self._links = [self._open(0)]  # New calls use the last one.
        self._transfer_links: list[Link] = []

    @contextlib.contextmanager
    def use(self) -> Iterator[Link]:
        with self._lock:
            if self.is_closed:
                raise KvrelayError("the client is closed")
            link = self._links[-1]
            link.num_calls += 1
        try:
            yield link
        finally:
            with self._lock:
                link.num_calls -= 1

    @contextlib.contextmanager
    def open_for_transfer(self, index: int) -> Iterator[Link]:
        """Opens a separate connection to that target, tuned for a large file on a slow link."""
        with self.use(), self._lock:
            link = self._open(index, _TRANSFER_OPTIONS)
            self._transfer_links.append(link)
        try:
            yield link
        finally:
            with self._lock:
                self._transfer_links.remove(link)
            link.channel.close()

    def fail_over(self, failed: Link) -> None:
        """Opens a new shared connection to the next target, unless another call has done so.

        The connection is new even for a single target: a balancer may then pick another worker.
        """
        with self._lock:
            current = self._links[-1]
            # Other calls may have failed over meanwhile, even back to the same target.
            is_back = len(self.targets) > 1 and current.index == failed.index
            if self.is_closed or not (current is failed or is_back):
                return
            unused = [link for link in self._links if link.num_calls == 0]
            used = [link for link in self._links if link not in unused]
            self._links = [*used, self._open((failed.index + 1) % len(self.targets))]
        for link in unused:
            link.channel.close()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for link in [*self._links, *self._transfer_links]:
            link.channel.close()

    def _open(self, index: int, extra: Sequence[tuple[str, object]] = _CALL_OPTIONS) -> Link:
        options: list[tuple[str, object]] = [*_OPTIONS, *extra]
        tls = self._tls
        if tls is None:
            return Link(index, grpc.insecure_channel(self.targets[index], options))
        files = [Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert)]
        name = [("grpc.ssl_target_name_override", tls.peer_name)] if tls.peer_name else []
        credentials = grpc.ssl_channel_credentials(*files)
        return Link(index, grpc.secure_channel(self.targets[index], credentials, [*options, *name]))
