"""The state dict in a file."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay.errors import DataLossError, InvalidArgumentError, KvrelayError
from kvrelay.state import safetensors
from kvrelay.state.manifest import (
    FILE_TYPES,
    Manifest,
    check_format,
    check_num_layers,
    dense_pages,
    first_kv_layer,
    require,
)
from kvrelay.state.safetensors import NDArray, StrPath, TensorFile
from kvrelay.state.shapes import RECURRENT_KINDS, KvShape, LayerShape, RecurrentShape


class StateFile:
    """A state dict's tensors, whole or by slot.

    Slots are always [tokens, heads, ...] or, in a recurrent layer, [sequences, ...].
    """

    def __init__(self, manifest: Manifest, tensors: TensorFile) -> None:
        self.manifest = manifest
        self._tensors = tensors

    def check_unchanged(self) -> None:
        """Raises if the file has changed. Call it after reading, before using what was read."""
        self._tensors.check_unchanged()

    def read(self, layer: int, kind: str) -> NDArray:
        return self._tensors.read(_name(layer, kind))

    def write(self, layer: int, kind: str, array: NDArray) -> None:
        self._tensors.write(_name(layer, kind), array)

    def read_slots(self, layer: int, kind: str, first: int, count: int) -> NDArray:
        name, m = _name(layer, kind), self.manifest
        shape = m.slot_shape(layer, kind)
        if not m.is_dense or kind in RECURRENT_KINDS:
            return self._tensors.read(name, first * math.prod(shape), (count, *shape))
        slots = np.empty((count, *shape), safetensors.NUMPY_TYPES[m.file_type(kind)])
        for rows, head, element in self._dense_strips(layer, first, count):
            slots[rows, head] = self._tensors.read(name, element, slots[rows, head].shape)
        return slots

    def write_slots(self, layer: int, kind: str, first: int, slots: NDArray) -> None:
        name = _name(layer, kind)
        if not self.manifest.is_dense or kind in RECURRENT_KINDS:
            self._tensors.write(name, slots, first * math.prod(slots.shape[1:]))
            return
        for rows, head, element in self._dense_strips(layer, first, len(slots)):
            self._tensors.write(name, slots[rows, head], element)

    def _dense_strips(self, layer: int, first: int, count: int) -> Iterator[tuple[slice, int, int]]:
        """Yields the rows, head and first element of each segment that is contiguous on disk."""
        m, done = self.manifest, 0
        num_heads, head_dim = m.slot_shape(layer, "k_cache")
        while done < count:
            sequence, token = divmod(first + done, m.page_size)
            length = min(count - done, m.page_size - token)
            for head in range(num_heads):
                row = (sequence * num_heads + head) * m.page_size + token
                yield slice(done, done + length), head, row * head_dim
            done += length


@contextlib.contextmanager
def open_file(path: StrPath) -> Iterator[StateFile]:
    """Opens a state-dict file, after validating all of it."""
    with Path(path).open("rb") as file:
        try:
            tensors = safetensors.read_header(file)
            manifest = _read_manifest(tensors)
        except KvrelayError as error:
            raise type(error)(f"{path}: {error}") from None
        yield StateFile(manifest, tensors)


@contextlib.contextmanager
def create_file(path: StrPath, manifest: Manifest) -> Iterator[StateFile]:
    """Creates a zero-filled file, which appears at `path` only if the block does not raise."""
    indices = _index_tensors(manifest)
    shapes = {name: ("I32", array.shape) for name, array in indices.items()}
    with safetensors.create(
        path, {**shapes, **_layer_shapes(manifest)}, _metadata(manifest)
    ) as out:
        for name, array in indices.items():
            out.write(name, array)
        yield StateFile(manifest, out)


def _name(layer: int, kind: str) -> str:
    return f"layers.{layer}.{kind}"


def _layer_shapes(m: Manifest) -> safetensors.Shapes:
    return {
        _name(layer, kind): (m.file_type(kind), m.file_shape(layer, kind))
        for layer in range(m.num_layers)
        for kind in m.tensor_kinds(layer)
    }


def _index_tensors(m: Manifest) -> dict[str, NDArray]:
    values: dict[str, Any] = {"seq_lens": m.seq_lens, "tokens": list(itertools.chain(*m.tokens))}
    if not m.is_dense:
        values["kv_indptr"] = [0, *itertools.accumulate(map(len, m.page_tables))]
        values["kv_indices"] = list(itertools.chain(*m.page_tables))
    if m.next_position != m.seq_lens:  # positions ascend, so any gap shows here
        values["positions"] = np.reshape(m.position_runs(), (-1, 2))
        values["next_position"] = m.next_position
    return {name: np.array(value, "<i4") for name, value in values.items()}


def _geometry(m: Manifest) -> dict[str, str]:
    shape = m.uniform_shape
    values = {
        "batch_size": len(m.seq_lens),
        "num_layers": m.num_layers,
        **({"num_heads": shape.num_heads, "head_dim": shape.head_dim} if shape else {}),
        "dtype": m.dtype,
        "kv_layout": "HND" if m.is_dense else "NHD",
        **({} if m.is_dense else {"page_size": m.page_size, "next_free_page": m.num_pages}),
    }
    return {key: str(value) for key, value in values.items()}


def _metadata(m: Manifest) -> dict[str, str]:
    metadata = {"format": m.format, "version": str(m.version), **_geometry(m)}
    metadata["derived_from_tokens"] = json.dumps(m.derived_from_tokens)
    if m.fingerprint is not None:
        metadata["fingerprint"] = json.dumps(m.fingerprint)
    if any(m.chats):
        metadata["chats"] = json.dumps(m.chats, ensure_ascii=False)
    return metadata


def _read_manifest(file: TensorFile) -> Manifest:
    metadata = file.metadata
    check_format(metadata.get("format"), metadata.get("version"))
    if "checksums" in metadata:
        file.verify_checksums()
    elif "fingerprint" in metadata:
        raise DataLossError("it has a fingerprint but no checksums")

    is_version_1 = int(metadata["version"]) == 1
    manifest = _read_geometry(file, _uniform_layers(file) if is_version_1 else _each_layer(file))
    manifest.check_pages()
    known = _layer_shapes(manifest)
    # In version 2 a layer without tensors keeps nothing. So if a misspelt or a future kind of
    # tensor were ignored, its layer's state would be lost without an error.
    for name in file.tensors:
        require(
            is_version_1 or name in known or not name.startswith("layers."),
            f"it has a tensor {name}, which belongs to none of its {manifest.num_layers} layers",
        )
    for name, expected in known.items():
        tensor = _find(file, name)
        found = (tensor.dtype, tensor.shape)
        require(found == expected, f"{name} is {found}, not {expected}")
    for key, value in _geometry(manifest).items():
        stated = metadata.get(key, value)
        require(stated == value, f"{key} is {stated}, but the tensors say {value}")

    tokens = _integers(file, "tokens") if "tokens" in file.tensors else None
    runs = _integers(file, "positions", width=2) if "positions" in file.tensors else None
    manifest.set_flat(tokens, runs)
    if "next_position" in file.tensors:
        manifest.next_position = _integers(file, "next_position")
    manifest.complete()
    return manifest


def _extents(file: TensorFile, name: str, rank: int) -> tuple[int, ...]:
    shape = _find(file, name).shape
    require(len(shape) == rank, f"{name} has the shape {list(shape)}")
    return shape


def _kv_shape(file: TensorFile, layer: int) -> KvShape:
    keys = _extents(file, _name(layer, "k_cache"), 4)
    return KvShape(num_heads=keys[1 if file.metadata["format"] == "dense" else 2], head_dim=keys[3])


def _uniform_layers(file: TensorFile) -> list[LayerShape]:
    """In version 1 every layer is like the first."""
    layers = {match[1] for name in file.tensors if (match := re.match(r"layers\.(\d+)\.", name))}
    return [_kv_shape(file, 0)] * len(layers)


def _each_layer(file: TensorFile) -> list[LayerShape]:
    """In version 2 a layer may have no tensor, so only the metadata can say how many there are."""
    count = file.metadata.get("num_layers", "")
    require(
        count.isdecimal() and len(count) <= 9,
        "version 2 needs the number of layers in its metadata, as num_layers",
    )
    check_num_layers(int(count))
    for key in ("num_heads", "head_dim"):
        require(
            key not in file.metadata,
            f"version 2 has no {key} in its metadata; each layer has its own",
        )
    return [_layer_shape(file, layer) for layer in range(int(count))]


def _layer_shape(file: TensorFile, layer: int) -> LayerShape:
    if _name(layer, "k_cache") in file.tensors:
        return _kv_shape(file, layer)
    conv, matrices = (_name(layer, kind) for kind in RECURRENT_KINDS)
    if conv not in file.tensors and matrices not in file.tensors:
        return None
    return RecurrentShape.of_tensors(_extents(file, conv, 3), _extents(file, matrices, 4))


def _read_geometry(file: TensorFile, layers: list[LayerShape]) -> Manifest:
    keys = _find(file, _name(first_kv_layer(layers), "k_cache"))
    dtypes = {file_type: dtype for dtype, file_type in FILE_TYPES.items()}
    seq_lens = _integers(file, "seq_lens")
    if file.metadata["format"] == "dense":
        batch_size, _, padded_length, _ = keys.shape
        page_size, num_pages, tables = dense_pages(seq_lens, batch_size, padded_length)
    else:
        num_pages, page_size, _, _ = keys.shape
        tables = _read_page_tables(file)
    return Manifest(
        format=file.metadata["format"],
        dtype=dtypes.get(keys.dtype, keys.dtype),
        layers=layers,
        page_size=page_size,
        num_pages=num_pages,
        page_tables=tables,
        seq_lens=seq_lens,
        tokens=[],
        positions=[],
        next_position=[],
        chats=_json(file, "chats", list) or [],
        fingerprint=_json(file, "fingerprint", dict),
        derived_from_tokens=bool(_json(file, "derived_from_tokens", bool)),
    )


def _read_page_tables(file: TensorFile) -> list[list[int]]:
    bounds, pages = _integers(file, "kv_indptr"), _integers(file, "kv_indices")
    require(
        bounds[:1] == [0] and bounds[-1] == len(pages) and bounds == sorted(bounds),
        "kv_indptr must ascend from 0 to the length of kv_indices",
    )
    return [pages[start:stop] for start, stop in itertools.pairwise(bounds)]


def _find(file: TensorFile, name: str) -> safetensors.Tensor:
    require(name in file.tensors, f"it has no tensor {name}")
    return file.tensors[name]


def _integers(file: TensorFile, name: str, width: int | None = None) -> list[Any]:
    tensor = _find(file, name)
    require(
        tensor.dtype in ("I32", "I64")
        and tensor.shape
        and tensor.shape[1:] == ((width,) if width else ()),
        f"{name} is {tensor.dtype} {list(tensor.shape)}",
    )
    return list(file.read(name).tolist())


def _json(file: TensorFile, key: str, expected: type) -> Any:
    if key not in file.metadata:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(file.metadata[key]), expected):
            return value
    raise InvalidArgumentError(f"{key} is not a JSON {expected.__name__}")
