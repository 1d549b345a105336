"""Streams state dicts between workers and files, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

from kvrelay._connection import Service
from kvrelay._proto import Proto, enum_value
from kvrelay.errors import DataLossError
from kvrelay.options import DType
from kvrelay.state import wire
from kvrelay.state.file import create_file, open_file
from kvrelay.state.safetensors import StrPath


def receive_file(messages: Iterator[Proto], path: StrPath) -> None:
    """Writes a file from one message with a `manifest`, followed by messages with a `chunk`."""
    first = next(messages, None)
    if first is None or not first.HasField("manifest"):
        raise DataLossError("the stream does not begin with a manifest")
    with create_file(path, wire.parse_manifest(first.manifest)) as file:
        wire.write_chunks((message.chunk for message in messages), file)


def export_file(
    sessions: Service,
    ids: list[str],
    path: StrPath,
    dense: bool,
    page_size: int | None,
    dtype: DType | None,
) -> None:
    def write_file(_request: Proto, messages: Iterator[Proto]) -> Iterator[None]:
        receive_file(messages, path)  # A retry starts the file again.
        yield

    download = sessions.download(
        "ExportSessions",
        write_file,
        session_ids=ids,
        dense=dense,
        page_size=page_size,
        dtype=None if dtype is None else enum_value("DType", dtype),
    )
    list(download)


def import_file(sessions: Service, path: StrPath, **open_fields: Any) -> list[Proto]:
    """Returns a Session message for each sequence."""
    with open_file(path) as file:
        opening = {"open": {"manifest": wire.manifest_fields(file.manifest), **open_fields}}

        def requests() -> Iterator[dict[str, Any]]:
            yield opening
            yield from ({"chunk": chunk} for chunk in wire.read_chunks(file))

        return list(sessions.upload("ImportSessions", requests).sessions)
