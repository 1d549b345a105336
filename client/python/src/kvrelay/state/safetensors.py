"""Safetensors files with kvrelay's checksums, read and written a piece at a time."""

import contextlib
import errno
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
import xxhash

from kvrelay.errors import DataLossError, InvalidArgumentError

StrPath: TypeAlias = str | os.PathLike[str]
NDArray: TypeAlias = npt.NDArray[Any]
Shapes: TypeAlias = Mapping[str, tuple[str, tuple[int, ...]]]  # name: (type, shape)

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}

_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies, in bytes from the start of the data."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class TensorFile:
    """An open file. Not thread-safe."""

    def __init__(
        self, file: BinaryIO, data_start: int, tensors: dict[str, Tensor], metadata: dict[str, str]
    ) -> None:
        self._file = file
        self._data_start = data_start
        self.tensors = tensors
        self.metadata = metadata
        self._opened_as = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raises if the file was written to after it was opened, and so after it was checked."""
        if self._stamp() != self._opened_as:
            raise DataLossError(f"{self._file.name} changed while it was being read")

    def read(self, name: str, first: int = 0, shape: tuple[int, ...] | None = None) -> NDArray:
        """An array of `shape` from element `first` on; by default the whole tensor."""
        tensor = self.tensors[name]
        array = np.empty(tensor.shape if shape is None else shape, NUMPY_TYPES[tensor.dtype])
        self._file.seek(self._data_start + tensor.start + first * array.itemsize)
        if self._file.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise DataLossError(f"it ends within {name}")
        return array

    def write(self, name: str, array: NDArray, first: int = 0) -> None:
        self._file.seek(self._data_start + self.tensors[name].start + first * array.itemsize)
        self._file.write(_bytes_of(np.ascontiguousarray(array)))

    def compute_checksums(self) -> dict[str, str]:
        entries = sorted((key.encode(), value.encode()) for key, value in self.metadata.items())
        covered = b"".join(b"%s\0%s\0" % entry for entry in entries if entry[0] != b"checksums")
        checksums = {_METADATA: xxhash.xxh3_64_hexdigest(covered)}
        for name, tensor in self.tensors.items():
            digest = xxhash.xxh3_64()
            self._file.seek(self._data_start + tensor.start)
            for offset in range(tensor.start, tensor.stop, _BLOCK_BYTES):
                digest.update(self._file.read(min(_BLOCK_BYTES, tensor.stop - offset)))
            checksums[name] = digest.hexdigest()
        return checksums

    def verify_checksums(self) -> None:
        try:
            stored = json.loads(self.metadata["checksums"])
        except (ValueError, RecursionError):
            stored = None
        if not isinstance(stored, dict):
            raise DataLossError("checksums is not a JSON object")
        computed = self.compute_checksums()
        for name in [*computed, *stored]:
            if stored.get(name) != computed.get(name):
                raise DataLossError(f"{name} fails its checksum")


def read_header(file: BinaryIO) -> TensorFile:
    file_bytes = os.fstat(file.fileno()).st_size
    prefix = file.read(9)
    header_bytes = int.from_bytes(prefix[:8], "little")
    if header_bytes > _MAX_HEADER_BYTES or prefix[8:] not in (b"{", b""):
        raise InvalidArgumentError("it is not a safetensors file")
    data_bytes = file_bytes - 8 - header_bytes
    if data_bytes < 0:
        raise DataLossError("it ends within its header")
    try:
        header = json.loads((prefix[8:] + file.read(max(header_bytes - 1, 0))).decode())
        metadata = header.pop(_METADATA, {})
        for entry in metadata.items():
            "".join(entry).encode()  # refuses all but valid strings
        tensors = {name: _parse_tensor(name, entry) for name, entry in header.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"its safetensors header is malformed: {error}") from None
    for name, tensor in tensors.items():
        if tensor.stop > data_bytes:
            raise DataLossError(f"it ends within {name}")
    return TensorFile(file, 8 + header_bytes, tensors, metadata)


@contextlib.contextmanager
def create(path: StrPath, shapes: Shapes, metadata: dict[str, str]) -> Iterator[TensorFile]:
    """Creates zero-filled tensors. Unless the block raises, they reach `path` with checksums."""
    tensors, size = {}, 0
    # The widest elements first, so that every tensor is aligned.
    for name in sorted(shapes, key=lambda name: -NUMPY_TYPES[shapes[name][0]].itemsize):
        dtype, shape = shapes[name]
        start, size = size, size + math.prod(shape) * NUMPY_TYPES[dtype].itemsize
        tensors[name] = Tensor(dtype, shape, start, size)
    # Checksums have a fixed width, so the header's length is known before they are.
    data_start = len(_header(tensors, metadata, dict.fromkeys([_METADATA, *tensors], "0" * 16)))
    with _replacing(Path(path)) as file:
        file.truncate(data_start + size)
        result = TensorFile(file, data_start, tensors, metadata)
        yield result
        header = _header(tensors, metadata, result.compute_checksums())
        file.seek(0)
        file.write(header)


def _bytes_of(array: NDArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _parse_tensor(name: str, entry: Any) -> Tensor:
    dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)):
        raise ValueError(f"{name} has a bad shape or offset")
    if dtype in NUMPY_TYPES and stop - start != math.prod(shape) * NUMPY_TYPES[dtype].itemsize:
        raise ValueError(f"{name} has {stop - start} bytes for the shape {list(shape)}")
    return Tensor(dtype, shape, start, stop)


def _header(tensors: dict[str, Tensor], metadata: dict[str, str], sums: dict[str, str]) -> bytes:
    header: dict[str, Any] = {_METADATA: {**metadata, "checksums": json.dumps(sums)}}
    for name, t in tensors.items():
        header[name] = {"dtype": t.dtype, "shape": t.shape, "data_offsets": [t.start, t.stop]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise InvalidArgumentError("the chats are too long for one file; export fewer sessions")
    return len(text).to_bytes(8, "little") + text


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"{path} exists and is not a regular file")
    path = path.resolve()  # renaming would replace a link, and leave its file as it was
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("x+b") as file:
            if path.exists():
                temporary.chmod(path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        # Some folders cannot be synced at all, by their file system or their permissions.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
