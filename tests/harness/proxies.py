"""Proxies that stand between a caller and a worker, and inject faults on request."""

import contextlib
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from harness.addresses import GRPC_PORT, new_address, new_host


class ByteProxy:
    """Forwards TCP to a worker, or each connection to the next of several, as a balancer does.

    Faults apply to the bytes that the worker sends back. While `is_down` is true, every new
    connection is closed at once.
    """

    def __init__(self, *workers):
        self._targets = itertools.cycle([(worker.host, GRPC_PORT) for worker in workers])
        self._listener = socket.create_server((new_host(), GRPC_PORT))
        self.grpc = f"{self._listener.getsockname()[0]}:{GRPC_PORT}"
        self._sockets = set()
        self._lock = threading.Lock()
        self._fault = None
        self._bytes_to_fault = 0
        self._flows = threading.Event()
        self._flows.set()
        self.is_down = False
        self.has_struck = threading.Event()
        self.rewrite = lambda block: block
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.release()
        self.cut()

    def plan(self, fault, after_bytes=0):
        """Injects "hold", "cut" or "corrupt" after so many more bytes, and sets `has_struck`."""
        with self._lock:
            self.has_struck.clear()
            self._fault, self._bytes_to_fault = fault, after_bytes

    def spoil_headers(self, number):
        """Damages the headers of the first answer on connection `number`, counted from 0."""
        numbers = itertools.count()

        def rewrite(block):
            if b"content-type" not in block or next(numbers) != number:
                return block
            self.has_struck.set()
            return block.replace(b"@\x0ccontent-type", b"P\x0ccontent-type")  # HPACK: one bit off

        self.rewrite = rewrite

    def release(self):
        """Ends a hold, and forgets a fault that is still planned."""
        self._fault = None
        self._flows.set()

    def cut(self):
        """Breaks every open connection."""
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        if self.is_down:
            near.close()
            return
        target = next(self._targets)
        with contextlib.suppress(OSError), near, socket.create_connection(target) as far:
            self._sockets |= {near, far}
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            forth = threading.Thread(target=self._pump, args=[near, far, socket.socket.sendall])
            forth.start()
            self._pump(far, near, self._send_back)
            forth.join()
            self._sockets -= {near, far}

    @staticmethod
    def _pump(source, sink, send):
        with contextlib.suppress(OSError):
            while block := source.recv(1 << 16):
                send(sink, block)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _send_back(self, sink, block):
        self._flows.wait()
        with self._lock:
            place = self._bytes_to_fault
            self._bytes_to_fault -= len(block)
            fault = self._fault if place < len(block) else None
            if fault:
                self._fault = None
        if fault:
            sink.sendall(block[:place])
            block = bytearray(block[place:])
            if fault == "corrupt":
                block[0] ^= 0x10
            elif fault == "cut":
                self.cut()
            else:
                self._flows.clear()
            self.has_struck.set()
            self._flows.wait()
        sink.sendall(self.rewrite(block))


class MessageProxy(grpc.GenericRpcHandler):
    """Forwards gRPC calls. A call breaks when `passes(method, is_request, bytes)` is false."""

    def __init__(self, worker_address):
        self._target = worker_address
        self.grpc = new_address()
        self.passes = lambda *message: True
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self])
        self._server.add_insecure_port(self.grpc)
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()

    def service(self, details):
        path = details.method
        method = path.rpartition("/")[2]

        def forward(requests, context):
            def passing():
                with contextlib.suppress(grpc.RpcError):
                    for request in requests:
                        if not self.passes(method, True, request):
                            return context.cancel()
                        yield request

            options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(self._target, options) as channel:
                context.add_callback(channel.close)
                call = channel.stream_stream(path)(passing(), metadata=details.invocation_metadata)
                try:
                    for response in call:
                        if not self.passes(method, False, response):
                            context.abort(grpc.StatusCode.UNAVAILABLE, "the link broke")
                        yield response
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)
