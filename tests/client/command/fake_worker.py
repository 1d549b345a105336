"""An InferenceService on loopback that records its requests and gives fixed answers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from kvrelay._proto import find_method, message_class

TOTALS = {
    "request_id": "r1",
    "seed": 2**64 - 1,
    "usage": {
        "prompt_tokens": 40,
        "remote_tokens": 39,
        "kv_bytes_received": 5 << 30,
        "fallback": "peer lost",
    },
    "timing": {"prefill_ms": 12.5},
}


def _choice(request, index, text, is_last):
    tokens = list(text.encode())
    choice = {"index": index, "text": text, "token_ids": tokens}
    if request.HasField("logprobs"):
        choice["logprobs"] = [{"sampled": {"token_id": each, "logprob": -0.1}} for each in tokens]
    if is_last:
        choice["finish_reason"] = "FINISH_REASON_LENGTH" if index else "FINISH_REASON_STOP"
    return choice


def _misbehave_if_asked(request, context):
    if request.text == "fail":
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "no room")
    if request.text == "hang":
        has_ended = threading.Event()
        if context.add_callback(has_ended.set):
            has_ended.wait()
        context.abort(grpc.StatusCode.CANCELLED, "")


def _generate(request, context):
    _misbehave_if_asked(request, context)
    choices = [_choice(request, i, f"hello {i}", True) for i in range(max(request.n, 1))]
    return {"choices": choices, **TOTALS}


def _generate_stream(request, context):
    indices = range(max(request.n, 1))[::-1]
    for i in indices:
        yield {"choices": [_choice(request, i, "hel", False)]}
    _misbehave_if_asked(request, context)
    for i in indices:
        yield {"choices": [_choice(request, i, f"lo {i}", True)], **TOTALS}


# Each handler returns or yields the fields of its response.
_HANDLERS = {
    "Generate": _generate,
    "GenerateStream": _generate_stream,
    "Tokenize": lambda request, _: {"token_ids": list(request.text.encode())},
    "Detokenize": lambda request, _: {"text": bytes(request.token_ids).decode()},
    "GetModelInfo": lambda *_: {"model": "org/fake", "kv_dtype": "D_TYPE_BF16"},
    "GetCacheStats": lambda *_: {"free_pages": 77},
}


class FakeWorker(grpc.GenericRpcHandler):
    """A worker whose tokens are bytes.

    Choice i of every answer is "hello i". A stream sends it in two pieces, the last choice first.
    The prompt "fail" is refused after the first piece, and "hang" then waits to be cancelled.
    """

    def __init__(self):
        self.grpc = None
        self.last_request = None

    @contextlib.contextmanager
    def running(self):
        server = grpc.server(ThreadPoolExecutor(4), handlers=[self])
        self.grpc = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield self
        finally:
            server.stop(0).wait()

    def service(self, details):
        name = details.method.removeprefix("/kvrelay.v1.InferenceService/")
        if name not in _HANDLERS:
            return None
        method = find_method("InferenceService", name)
        response = message_class(method.output_type.name)

        def handle(request, context):
            self.last_request = request
            return _HANDLERS[name](request, context)

        make_handler = grpc.unary_unary_rpc_method_handler
        if name == "GenerateStream":
            make_handler = grpc.unary_stream_rpc_method_handler
        return make_handler(
            handle,
            request_deserializer=message_class(method.input_type.name).FromString,
            response_serializer=lambda fields: response(**fields).SerializeToString(),
        )
