"""The state dict as messages: a manifest, then chunks."""

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, fields
from typing import Any

import numpy as np
import xxhash

from kvrelay._proto import Proto, enum_value, enum_word
from kvrelay._replies import as_dict
from kvrelay.errors import DataLossError
from kvrelay.state.file import StateFile
from kvrelay.state.manifest import Manifest, check_format, check_num_layers, require
from kvrelay.state.safetensors import NUMPY_TYPES, NDArray
from kvrelay.state.shapes import KvShape, LayerShape, RecurrentShape

_PAYLOAD_BYTES = 1 << 20
_ADDRESS = ("layer", "first_head", "num_heads", "first_position", "num_tokens")


def parse_manifest(message: Proto) -> Manifest:
    check_format(message.format, str(message.version))
    require(message.kv_layout == "NHD", f"kv_layout is {message.kv_layout!r}")
    manifest = Manifest(
        format=message.format,
        dtype=enum_word(message, "dtype"),
        layers=_parse_layers(message),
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
        "version": m.version,
        "fingerprint": m.fingerprint,
        "batch_size": len(m.seq_lens),
        "num_layers": m.num_layers,
        **_layer_fields(m),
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
    used_slots = _used_slots(m)
    used_states = [(i, i + 1) for i, length in enumerate(m.seq_lens) if length]
    for layer, shape in enumerate(m.layers):
        if shape is None:
            continue
        step = max(1, _PAYLOAD_BYTES // _slot_bytes(m, layer))
        for start, stop in used_slots if isinstance(shape, KvShape) else used_states:
            for first in range(start, stop, step):
                yield _read_chunk(file, (layer, 0, shape.num_heads, first, min(step, stop - first)))


def write_chunks(chunks: Iterable[Proto], file: StateFile) -> None:
    """Writes chunks to the file. Raises unless they are intact and cover every slot in use."""
    m = file.manifest
    is_used = _usage_by_layer(m)
    ends, num_missing = [0] * m.num_layers, [int(each.sum()) for each in is_used]
    for chunk in chunks:
        layer, first, count = chunk.layer, chunk.first_position, chunk.num_tokens
        payload, what = chunk.payload, f"the chunk of layer {layer} at slot {first}"
        if _checksum([getattr(chunk, field) for field in _ADDRESS], payload) != chunk.checksum:
            raise DataLossError(f"{what} fails its checksum")
        shape = m.layers[layer] if 0 <= layer < m.num_layers else None
        require(
            shape is not None
            and ends[layer] <= first <= first + count <= len(is_used[layer])
            and (chunk.first_head, chunk.num_heads) == (0, shape.num_heads)
            and len(payload) == count * _slot_bytes(m, layer)
            and (isinstance(shape, KvShape) or (count == 1 and is_used[layer][first])),
            f"{what} does not fit the manifest",
        )
        ends[layer] = first + count
        is_kept = is_used[layer][first : first + count]
        num_missing[layer] -= int(is_kept.sum())
        _write_payload(file, layer, first, payload, is_kept)
    for layer, count in enumerate(num_missing):
        if count:
            missing = "slots" if isinstance(m.layers[layer], KvShape) else "recurrent states"
            raise DataLossError(f"the stream ended without {count} {missing} of layer {layer}")


def _parse_layers(message: Proto) -> list[LayerShape]:
    check_num_layers(message.num_layers)
    if message.version == 1:
        require(not message.layers, "a manifest that has layers must have version 2, not 1")
        return [KvShape(message.num_heads, message.head_dim)] * int(message.num_layers)
    require(
        message.num_heads == message.head_dim == 0,
        "in version 2, num_heads and head_dim must be 0; each layer has its own",
    )
    require(
        message.num_layers == len(message.layers),
        f"num_layers is {message.num_layers}, but layers has {len(message.layers)} entries",
    )
    return [_parse_layer(layer, i) for i, layer in enumerate(message.layers)]


def _parse_layer(message: Proto, i: int) -> LayerShape:
    heads = KvShape(message.num_heads, message.head_dim)
    state = RecurrentShape(*(getattr(message.recurrent, f.name) for f in fields(RecurrentShape)))
    stated: list[LayerShape] = [shape for shape in (heads, state) if any(astuple(shape))]
    require(len(stated) < 2, f"layer {i} has both keys and values and a recurrent state")
    return stated[0] if stated else None


def _layer_fields(m: Manifest) -> dict[str, Any]:
    def fields_of(shape: LayerShape) -> dict[str, Any]:
        if isinstance(shape, RecurrentShape):
            return {"recurrent": asdict(shape)}
        return asdict(shape) if shape else {}

    uniform = m.uniform_shape
    return asdict(uniform) if uniform else {"layers": [fields_of(shape) for shape in m.layers]}


def _read_chunk(file: StateFile, address: tuple[int, int, int, int, int]) -> dict[str, Any]:
    layer, _, _, first, count = address
    kinds = file.manifest.tensor_kinds(layer)
    arrays = [file.read_slots(layer, kind, first, count) for kind in kinds]
    # A chunk gets a new checksum, and a worker accepts the import once it has every chunk.
    file.check_unchanged()
    payload = b"".join(array.tobytes() for array in arrays)
    header = dict(zip(_ADDRESS, address, strict=True))
    return {**header, "checksum": _checksum(address, payload), "payload": payload}


def _write_payload(
    file: StateFile, layer: int, first: int, payload: bytes, is_kept: NDArray
) -> None:
    """`is_kept` has an entry for each of the payload's slots. The others are written as zeros."""
    m, offset = file.manifest, 0
    for kind in m.tensor_kinds(layer):
        shape = (len(is_kept), *m.slot_shape(layer, kind))
        slots = np.frombuffer(payload, NUMPY_TYPES[m.file_type(kind)], math.prod(shape), offset)
        offset += slots.nbytes
        slots = slots.reshape(shape).copy()
        slots[~is_kept] = 0
        file.write_slots(layer, kind, first, slots)


def _checksum(address: Iterable[int], payload: bytes) -> int:
    seed = xxhash.xxh3_64_intdigest(struct.pack("<5i", *address))
    return xxhash.xxh3_64_intdigest(payload, seed)


def _slot_bytes(m: Manifest, layer: int) -> int:
    return sum(
        math.prod(m.slot_shape(layer, kind)) * NUMPY_TYPES[m.file_type(kind)].itemsize
        for kind in m.tensor_kinds(layer)
    )


def _usage_by_layer(m: Manifest) -> list[NDArray]:
    """For each slot of each layer, whether some sequence uses it."""
    tokens = np.zeros(m.num_pages * m.page_size, bool)
    for start, stop in _used_slots(m):
        tokens[start:stop] = True
    states, nothing = np.array(m.seq_lens) > 0, np.zeros(0, bool)
    return [
        tokens if isinstance(shape, KvShape) else states if shape else nothing for shape in m.layers
    ]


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
