"""The state dict as messages: a manifest, then chunks."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from kvrelay._proto import Proto, enum_value, enum_word
from kvrelay._replies import as_dict
from kvrelay.errors import DataLossError
from kvrelay.state.file import StateFile
from kvrelay.state.manifest import VERSION, Manifest, check_format, require
from kvrelay.state.safetensors import NUMPY_TYPES

_PAYLOAD_BYTES = 1 << 20
_ADDRESS = ("layer", "first_head", "num_heads", "first_position", "num_tokens")


def parse_manifest(message: Proto) -> Manifest:
    check_format(message.format, str(message.version))
    require(message.kv_layout == "NHD", f"kv_layout is {message.kv_layout!r}")
    manifest = Manifest(
        format=message.format,
        dtype=enum_word(message, "dtype"),
        num_layers=message.num_layers,
        num_heads=message.num_heads,
        head_dim=message.head_dim,
        page_size=message.page_size,
        num_pages=message.next_free_page,
        page_tables=[list(table.pages) for table in message.page_indices_per_request],
        seq_lens=list(message.seq_lens),
        tokens=[],
        positions=[],
        next_position=list(message.next_position),
        chats=list(message.chats_json),
        fingerprint=as_dict(message.fingerprint) if message.HasField("fingerprint") else None,
        derived_from_tokens=message.derived_from_tokens,
    )
    manifest.check_pages()
    runs = [(run.first, run.count) for run in message.positions]
    manifest.set_flat(message.tokens or None, runs or None)
    manifest.complete()
    return manifest


def manifest_fields(m: Manifest) -> dict[str, Any]:
    return {
        "format": m.format,
        "version": VERSION,
        "fingerprint": m.fingerprint,
        "batch_size": len(m.seq_lens),
        "num_layers": m.num_layers,
        "num_heads": m.num_heads,
        "head_dim": m.head_dim,
        "page_size": m.page_size,
        "kv_layout": "NHD",
        "dtype": enum_value("DType", m.dtype),
        "page_indices_per_request": [{"pages": table} for table in m.page_tables],
        "seq_lens": m.seq_lens,
        "next_free_page": m.num_pages,
        "tokens": list(itertools.chain(*m.tokens)),
        "positions": [{"first": first, "count": count} for first, count in m.position_runs()],
        "next_position": m.next_position,
        "derived_from_tokens": m.derived_from_tokens,
        "chats_json": m.chats if any(m.chats) else [],
    }


def read_chunks(file: StateFile) -> Iterator[dict[str, Any]]:
    """The fields of chunks that cover every slot in use."""
    m = file.manifest
    step = max(1, _PAYLOAD_BYTES // _slot_bytes(m))
    for layer, (start, stop) in itertools.product(range(m.num_layers), _used_slots(m)):
        for first in range(start, stop, step):
            count = min(step, stop - first)
            arrays = [file.read_slots(layer, kind, first, count) for kind in m.tensor_kinds]
            # A chunk gets a new checksum, and a worker accepts the import once it has every chunk.
            file.check_unchanged()
            payload = b"".join(array.tobytes() for array in arrays)
            address = (layer, 0, m.num_heads, first, count)
            fields = dict(zip(_ADDRESS, address, strict=True))
            yield {**fields, "checksum": _checksum(address, payload), "payload": payload}


def write_chunks(chunks: Iterable[Proto], file: StateFile) -> None:
    """Writes chunks to the file. Raises unless they are intact and cover every slot in use."""
    m = file.manifest
    is_used = np.zeros(m.num_pages * m.page_size, bool)
    for start, stop in _used_slots(m):
        is_used[start:stop] = True
    ends, num_missing = [0] * m.num_layers, [int(is_used.sum())] * m.num_layers
    for chunk in chunks:
        layer, first, count = chunk.layer, chunk.first_position, chunk.num_tokens
        payload, what = chunk.payload, f"the chunk of layer {layer} at slot {first}"
        if _checksum([getattr(chunk, field) for field in _ADDRESS], payload) != chunk.checksum:
            raise DataLossError(f"{what} fails its checksum")
        require(
            0 <= layer < m.num_layers
            and ends[layer] <= first <= first + count <= len(is_used)
            and (chunk.first_head, chunk.num_heads) == (0, m.num_heads)
            and len(payload) == count * _slot_bytes(m),
            f"{what} does not fit the manifest",
        )
        ends[layer] = first + count
        num_missing[layer] -= int(is_used[first : first + count].sum())
        offset = 0
        for kind in m.tensor_kinds:
            shape = (count, *m.slot_shape(kind))
            slots = np.frombuffer(payload, NUMPY_TYPES[m.file_type(kind)], math.prod(shape), offset)
            offset += slots.nbytes
            slots = slots.reshape(shape).copy()
            slots[~is_used[first : first + count]] = 0
            file.write_slots(layer, kind, first, slots)
    for layer, count in enumerate(num_missing):
        if count:
            raise DataLossError(f"the stream ended without {count} slots of layer {layer}")


def _checksum(address: Iterable[int], payload: bytes) -> int:
    seed = xxhash.xxh3_64_intdigest(struct.pack("<5i", *address))
    return xxhash.xxh3_64_intdigest(payload, seed)


def _slot_bytes(m: Manifest) -> int:
    return sum(
        math.prod(m.slot_shape(kind)) * NUMPY_TYPES[m.file_type(kind)].itemsize
        for kind in m.tensor_kinds
    )


def _used_slots(m: Manifest) -> list[tuple[int, int]]:
    """Returns the slots in use as maximal ranges [start, stop)."""
    ranges: list[tuple[int, int]] = []
    for page, fill in enumerate(m.page_fills()):
        start = page * m.page_size
        if ranges and ranges[-1][1] == start:
            ranges[-1] = (ranges[-1][0], start + fill)
        elif fill:
            ranges.append((start, start + fill))
    return ranges
