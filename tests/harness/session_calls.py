"""What the tests of sessions share: edited sessions, and calls that the client would not make."""

import contextlib

import grpc

from harness.calls import GREEDY, ids
from kvrelay._proto import message_class


def edited(client, name="", count=200):
    """A session whose tokens do not determine its KV."""
    session = client.create_session(name)
    session.append(ids(count))
    session.remove(20, 30)
    return session


def next_tokens(session):
    """The tokens that the session would answer with. The session stays as it is."""
    with session.fork() as fork:
        return fork.generate(ids(3), **GREEDY).token_ids


@contextlib.contextmanager
def session_call(target, method, arity="unary_unary", channel_options=()):
    """A method of SessionService that takes and gives protobuf messages."""
    with grpc.insecure_channel(
        target, [("grpc.enable_http_proxy", 0), *channel_options]
    ) as channel:
        yield getattr(channel, arity)(
            f"/kvrelay.v1.SessionService/{method}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=message_class(f"{method}Response").FromString,
        )


def import_requests(target, session, **fields):
    """The messages of an import of what the session holds."""
    with session_call(target, "ExportSessions", "unary_stream") as call:
        first, *rest = call(message_class("ExportSessionsRequest")(session_ids=[session.id]))
    request = message_class("ImportSessionsRequest")
    opening = request(open={"manifest": first.manifest, **fields})
    return [opening, *(request(chunk=message.chunk) for message in rest)]
