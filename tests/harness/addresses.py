"""Loopback addresses that no other test, and no other run of the tests, is using."""

import contextlib
import functools
import itertools
import os
import socket

GRPC_PORT, HTTP_PORT, ADMIN_PORT = 7100, 8100, 9100

_host_numbers = itertools.count(1)


@functools.cache
def _claim_block():
    """Claims 127.N.0.0/16 for this process, by holding one port in it. Returns N and the socket."""
    for offset in range(250):
        block = 1 + (os.getpid() + offset) % 250
        with contextlib.suppress(OSError):
            return block, socket.create_server((f"127.{block}.0.1", GRPC_PORT))
    raise RuntimeError(f"port {GRPC_PORT} is taken on every loopback address")


def new_host():
    """A fresh loopback address.

    Outgoing connections come from 127.0.0.1, so none can take this address's ports. A worker that
    is killed can therefore always come back where it was.
    """
    number = next(_host_numbers)
    return f"127.{_claim_block()[0]}.{number // 250}.{1 + number % 250}"


def new_address():
    """A gRPC address on a fresh host. Until something listens there, it refuses connections."""
    return f"{new_host()}:{GRPC_PORT}"
