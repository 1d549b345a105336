"""A state dict without its tensors."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvrelay.errors import FailedPreconditionError, InvalidArgumentError
from kvrelay.state.shapes import MAX_LAYERS, RECURRENT_KINDS, KvShape, LayerShape, RecurrentShape

FILE_TYPES = {"f32": "F32", "f16": "F16", "bf16": "BF16", "int8": "I8", "fp8": "F8_E4M3"}

_LATEST_VERSION = 2
_FINGERPRINT_KEYS = {"architecture", "shapes", "rope", "weights", "quantization"}
_MAX_BATCH_SIZE = 4096
_MAX_TOKENS = 2**23  # over all sequences
_MAX_POSITION = 2**30
_MAX_INT32 = 2**31 - 1


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidArgumentError(problem)


def check_format(format: str | None, version: str | None) -> None:
    require(format in ("paged", "dense"), f"format is {format!r}, not 'paged' or 'dense'")
    if version is None or not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise InvalidArgumentError(f"version is {version!r}")
    if int(version) > _LATEST_VERSION:
        raise FailedPreconditionError(
            f"version is {version}; this package reads versions 1 and {_LATEST_VERSION}"
        )


def check_num_layers(num_layers: int) -> None:
    require(1 <= num_layers <= MAX_LAYERS, f"num_layers is {num_layers}")


def first_kv_layer(layers: Sequence[LayerShape]) -> int:
    """The first layer with keys and values. Its tensors give the pages and the type of all."""
    for i, shape in enumerate(layers):
        if isinstance(shape, KvShape):
            return i
    raise InvalidArgumentError("none of the layers has keys and values")


@dataclass
class Manifest:
    """A dense one is described as on the wire: sequence i has page i, of the padded length.

    The lists have an entry for each sequence. `complete` fills those that are left empty.
    """

    format: str
    dtype: str
    layers: list[LayerShape]
    page_size: int
    num_pages: int
    page_tables: list[list[int]]
    seq_lens: list[int]
    tokens: list[list[int]]
    positions: list[list[int]]
    next_position: list[int]
    chats: list[str]
    fingerprint: dict[str, str] | None
    derived_from_tokens: bool

    @property
    def is_dense(self) -> bool:
        return self.format == "dense"

    @property
    def padded_length(self) -> int:
        return self.page_size if self.num_pages else 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def first_kv_layer(self) -> int:
        return first_kv_layer(self.layers)

    @property
    def kv_layers(self) -> list[int]:
        return [i for i, shape in enumerate(self.layers) if isinstance(shape, KvShape)]

    @property
    def recurrent_layers(self) -> list[int]:
        return [i for i, shape in enumerate(self.layers) if isinstance(shape, RecurrentShape)]

    @property
    def uniform_shape(self) -> KvShape | None:
        """The shape of all layers, if they have keys and values with the same heads."""
        first = self.layers[0]
        return first if isinstance(first, KvShape) and set(self.layers) == {first} else None

    @property
    def version(self) -> int:
        """Version 1 is written where it suffices, so that earlier releases can read the result."""
        return 1 if self.uniform_shape else 2

    @property
    def has_scales(self) -> bool:
        """Whether an element stands for itself times the scale of its token and head."""
        return self.dtype in ("int8", "fp8")

    def tensor_kinds(self, layer: int) -> tuple[str, ...]:
        """A layer's tensors, in the order of a chunk's payload."""
        if isinstance(self.layers[layer], KvShape):
            return ("k_cache", "v_cache", *(("k_scale", "v_scale") if self.has_scales else ()))
        return RECURRENT_KINDS if self.layers[layer] else ()

    def slot_shape(self, layer: int, kind: str) -> tuple[int, ...]:
        """A slot is one token's part of a tensor or, in a recurrent layer, one sequence's."""
        shape = self.layers[layer]
        assert shape is not None
        return shape.slot_shape(kind)

    def file_type(self, kind: str) -> str:
        return FILE_TYPES[self.dtype] if kind.endswith("cache") else "F32"

    def file_shape(self, layer: int, kind: str) -> tuple[int, ...]:
        slot = self.slot_shape(layer, kind)
        if kind in RECURRENT_KINDS:
            return (len(self.seq_lens), *slot)
        if self.is_dense:
            num_heads, head_dim = slot
            return (len(self.seq_lens), num_heads, self.padded_length, head_dim)
        return (self.num_pages, self.page_size, *slot)

    def page_fills(self) -> list[int]:
        """For each page, how many of its slots some sequence uses."""
        fills = [0] * self.num_pages
        for table, length in zip(self.page_tables, self.seq_lens, strict=True):
            for i, page in enumerate(table):
                fills[page] = max(fills[page], min(self.page_size, length - i * self.page_size))
        return fills

    def position_runs(self) -> list[tuple[int, int]]:
        return [run for positions in self.positions for run in _runs(positions)]

    def check_pages(self) -> None:
        """Checks the geometry and page tables, so that no length exceeds what the tensors hold."""
        require(self.dtype in FILE_TYPES, f"dtype is {self.dtype!r}")
        require(
            not (self.is_dense and self.has_scales), f"a dense state dict cannot be {self.dtype}"
        )
        check_num_layers(self.num_layers)
        first_kv_layer(self.layers)  # Raises if there is none.
        for i, shape in enumerate(self.layers):
            problem = shape.find_problem() if shape else None
            require(not problem, f"layer {i}'s {problem}")
        require(1 <= self.page_size <= _MAX_INT32, f"page_size is {self.page_size}")
        require(
            0 <= self.num_pages * self.page_size <= _MAX_INT32, "next_free_page is out of range"
        )
        batch_size = len(self.seq_lens)
        require(1 <= batch_size <= _MAX_BATCH_SIZE, f"batch_size is {batch_size}")
        require(
            len(self.page_tables) == batch_size, "seq_lens and the page tables differ in number"
        )
        for table, length in zip(self.page_tables, self.seq_lens, strict=True):
            require(
                length >= 0 and len(set(table)) == len(table) == -(-length // self.page_size),
                f"seq_lens has {length} for {len(set(table))} different pages of {self.page_size}",
            )
            require(
                all(0 <= page < self.num_pages for page in table),
                f"a page table names a page outside the {self.num_pages} that there are",
            )
        # Sequences may share pages, so the size of the tensors does not bound their sum.
        total = sum(self.seq_lens)
        require(
            total <= _MAX_TOKENS,
            f"seq_lens adds up to {total} tokens, and a state dict holds at most {_MAX_TOKENS}",
        )

    def set_flat(self, tokens: Sequence[int] | None, runs: Sequence[Sequence[int]] | None) -> None:
        """Sets the tokens and positions from lists that hold one sequence after another."""
        total = sum(self.seq_lens)
        if tokens is not None:
            require(len(tokens) == total, f"tokens has {len(tokens)} ids for {total} tokens")
            self.tokens = self._split(iter(tokens))
        if runs is not None:
            counts = [count for _, count in runs]
            require(
                sum(counts) == total and min(counts, default=1) > 0,
                f"the runs of positions do not add up to the {total} tokens",
            )
            self.positions = self._split(first + i for first, count in runs for i in range(count))

    def complete(self) -> None:
        """Fills in what may be left out, and checks all that `check_pages` does not."""
        lengths = self.seq_lens
        self.tokens = self.tokens or [[-1] * length for length in lengths]
        self.positions = self.positions or [list(range(length)) for length in lengths]
        for name, lists in (("tokens", self.tokens), ("positions", self.positions)):
            found = [len(each) for each in lists]
            require(found == lengths, f"{name} has the lengths {found}, but seq_lens is {lengths}")
        self.next_position = self.next_position or [p[-1] + 1 if p else 0 for p in self.positions]
        self.chats = self.chats or [""] * len(lengths)
        require(len(self.next_position) == len(lengths), "next_position is not one per sequence")
        require(
            len(self.chats) == len(lengths) and all(isinstance(c, str) for c in self.chats),
            "chats is not a string per sequence",
        )
        for tokens in self.tokens:
            require(all(-1 <= token <= _MAX_INT32 for token in tokens), "tokens has a bad id")
        for positions, following in zip(self.positions, self.next_position, strict=True):
            require(
                all(a < b for a, b in itertools.pairwise([-1, *positions, following]))
                and following <= _MAX_POSITION,
                f"positions and next_position must ascend from 0 up to {_MAX_POSITION}",
            )
        if self.fingerprint is not None:
            require(
                self.fingerprint.keys() == _FINGERPRINT_KEYS
                and all(isinstance(value, str) for value in self.fingerprint.values()),
                f"fingerprint must have the strings {', '.join(sorted(_FINGERPRINT_KEYS))}",
            )

    def _split(self, values: Iterator[int]) -> list[list[int]]:
        return [list(itertools.islice(values, length)) for length in self.seq_lens]


def dense_pages(
    seq_lens: list[int], batch_size: int, padded_length: int
) -> tuple[int, int, list[list[int]]]:
    """The page size, number of pages and page tables of dense tensors."""
    require(
        len(seq_lens) == batch_size and all(0 <= length <= padded_length for length in seq_lens),
        f"seq_lens is {seq_lens}, but the tensors have {batch_size} rows of {padded_length}",
    )
    tables = [[i] if length else [] for i, length in enumerate(seq_lens)]
    return (padded_length, batch_size, tables) if padded_length else (1, 0, tables)


def _runs(positions: list[int]) -> Iterator[tuple[int, int]]:
    for _, group in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = list(group)
        yield run[0][1], len(run)
