"""The state dict in memory: `{layer_index: layer}`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from kvrelay._requests import as_list
from kvrelay.state.arrays import has_torch, to_torch
from kvrelay.state.file import create_file, open_file
from kvrelay.state.key_positions import KeyPositions, hash_tokens, remember, remembered
from kvrelay.state.layers import (
    dense_layer,
    dequantize,
    keys_of,
    layer_arrays,
    make_layer,
    page_tables_of,
    shape_of,
    without_stray_states,
)
from kvrelay.state.manifest import FILE_TYPES, Manifest, dense_pages, first_kv_layer, require
from kvrelay.state.recurrent_lengths import check_lengths, remember_lengths
from kvrelay.state.safetensors import NUMPY_TYPES, NDArray, StrPath
from kvrelay.state.shapes import RECURRENT_KINDS

_AFTER_A_CUT = "if tokens were cut out, use kvrelay.carry_positions(original, edited)"


class _Origin(NamedTuple):
    """What a state dict was like when it was loaded, for detecting later changes."""

    digest: int
    page_size: int
    lengths: tuple[int, ...]
    # The list objects themselves, so that assigning a new list counts as a deliberate change.
    seq_lens: list[int]
    next_position: list[int]
    keys: KeyPositions | None


class StateDict(dict[int, Any]):
    """`{layer_index: layer}`, with what belongs to no layer as attributes.

    A dense layer is `(k, v)`, each [batch, heads, tokens, head_dim] and padded at the end. A paged
    layer is a dict of `format`, `batch_size`, `num_heads`, `head_dim`, `page_size`, `kv_layout`,
    `k_cache`, `v_cache`, `page_indices_per_request`, `seq_lens`, `next_free_page` and, with int8
    or fp8, `k_scale` and `v_scale`. Layers may differ in their heads.

    In either format, a recurrent layer is a dict of `format`, `conv_state` [batch, rows, channels]
    and `recurrent_state` [batch, heads, key_dim, value_dim], both float32. A layer that attends to
    the keys and values of another is None.

    Each list has an entry for each sequence, or is empty for the default.
    """

    def __init__(self, layers: Mapping[int, Any] | None = None) -> None:
        super().__init__(layers or {})
        self.seq_lens: list[int] = []
        """By default no token is padding. Paged layers have their own lengths, which prevail."""
        self.tokens: list[list[int]] = []
        """By default all are -1, which stands for an embedding or an unknown id."""
        self.positions: list[list[int]] = []
        """Each token's position. The default counts from 0, and is refused if keys have moved."""
        self.next_position: list[int] = []
        """By default one past the last."""
        self.chats: list[str] = []
        """JSON, or empty."""
        self.fingerprint: dict[str, str] | None = None
        self.derived_from_tokens = False
        """Saved as false if the KV, the tokens or the positions have changed since loading."""
        self._origin: _Origin | None = None

    def copy(self) -> "StateDict":
        return copy.copy(self)


def load_state_dict(
    path: StrPath, *, tensors: Literal["auto", "torch", "numpy"] = "auto"
) -> StateDict:
    """Reads and checks a file. `auto` gives PyTorch tensors if PyTorch is installed."""
    require(tensors in ("auto", "torch", "numpy"), f"tensors is {tensors!r}")
    wants_torch = tensors == "torch" or (tensors == "auto" and has_torch())
    with open_file(path) as file:
        m = file.manifest
        state = _without_layers(m)
        for i in range(m.num_layers):
            arrays = {kind: file.read(i, kind) for kind in m.tensor_kinds(i)}
            if wants_torch:
                arrays = {kind: to_torch(array) for kind, array in arrays.items()}
            state[i] = make_layer(m, i, arrays)
        file.check_unchanged()
    keys = KeyPositions(_key_hashes(state, m), m.positions)
    remember(keys)
    remember_lengths(state, m)
    return _with_origin(state, keys)


def save_state_dict(state: Mapping[int, Any], path: StrPath) -> None:
    """Writes a StateDict, or a plain dict of its shape, of NumPy arrays or PyTorch tensors.

    The file appears whole or not at all. Slots that no sequence uses are written as zeros, and
    so are the recurrent states of empty sequences.
    """
    m = _describe_for_copy(state)
    check_lengths(state, m)
    check_default_positions(state, m)
    if m.is_dense:
        unused = np.arange(m.padded_length) >= np.array(m.seq_lens)[:, None]
    else:
        unused = np.arange(m.page_size) >= np.array(m.page_fills(), int)[:, None]
    with create_file(path, m) as file:
        for i in range(m.num_layers):
            for kind, array in layer_arrays(state, i, m).items():
                if kind in RECURRENT_KINDS:
                    array = without_stray_states(array, m)
                else:
                    array = array.copy()
                    (array.swapaxes(1, 2) if m.is_dense else array)[unused] = 0
                file.write(i, kind, array)


def to_dense(state: Mapping[int, Any]) -> StateDict:
    """The same sequences in new tensors, with KV as `(k, v)` pairs. int8 and fp8 become f32."""
    m = _describe_for_copy(state)
    dense = _without_layers(m)
    for i in range(m.num_layers):
        dense[i] = dense_layer(state, i, m)
    if _default_positions_problem(state, m):  # They stay unstated, and so cannot be saved.
        dense.positions, dense.next_position = [], []
    origin = state._origin if isinstance(state, StateDict) else None
    return _with_origin(dense, origin.keys if origin else None)


def describe(state: Mapping[int, Any]) -> Manifest:
    """The checked manifest of a state dict, going by its first layer with keys and values."""
    require(
        state and set(state) == set(range(len(state))), "a state dict's keys are 0, 1, 2 and so on"
    )
    extras = state if isinstance(state, StateDict) else StateDict()
    layers = [shape_of(state[i], i) for i in range(len(state))]
    first = state[first_kv_layer(layers)]
    shape = tuple(keys_of(first).shape)
    if isinstance(first, Mapping):
        page_size = shape[1]
        seq_lens, tables = page_tables_of(first)
        num_pages = int(first.get("next_free_page", shape[0]))
    else:
        batch_size, _, padded_length, _ = shape
        seq_lens = as_list(extras.seq_lens) or [padded_length] * batch_size
        require(
            not extras._origin or max(seq_lens, default=0) <= padded_length,
            f"seq_lens is {seq_lens}, but the tensors hold {padded_length} tokens; {_AFTER_A_CUT}",
        )
        page_size, num_pages, tables = dense_pages(seq_lens, batch_size, padded_length)
    dtypes = {NUMPY_TYPES[file_type].name: dtype for dtype, file_type in FILE_TYPES.items()}
    type_name = str(keys_of(first).dtype).removeprefix("torch.")
    manifest = Manifest(
        format="paged" if isinstance(first, Mapping) else "dense",
        dtype=dtypes.get(type_name, type_name),
        layers=layers,
        page_size=page_size,
        num_pages=num_pages,
        page_tables=tables,
        seq_lens=seq_lens,
        tokens=[as_list(tokens) for tokens in extras.tokens],
        positions=[as_list(positions) for positions in extras.positions],
        next_position=as_list(extras.next_position),
        chats=list(extras.chats),
        fingerprint=copy.copy(extras.fingerprint),
        derived_from_tokens=extras.derived_from_tokens,
    )
    _refuse_stale_lengths(extras, manifest)
    manifest.check_pages()
    manifest.complete()
    return manifest


def _refuse_stale_lengths(state: StateDict, m: Manifest) -> None:
    origin = state._origin
    if origin is None:
        return
    is_as_long = tuple(m.seq_lens) == origin.lengths
    has_grown = m.is_dense and m.page_size > origin.page_size
    require(
        not (has_grown and is_as_long and state.seq_lens is origin.seq_lens),
        "the tensors have grown since loading; assign seq_lens",
    )
    require(
        is_as_long or state.next_position is not origin.next_position,
        f"the lengths have changed since loading; {_AFTER_A_CUT}, "
        "or else assign next_position, positions and tokens",
    )


def check_default_positions(state: Mapping[int, Any], m: Manifest) -> None:
    """Raises if `state` gives no positions, and its keys show that they do not count from 0."""
    problem = _default_positions_problem(state, m)
    require(
        not problem,
        f"no positions are given, but {problem}; {_AFTER_A_CUT}. Or else give the position of "
        "each key, as a StateDict's positions or from_transformers' position_ids",
    )


def _default_positions_problem(state: Mapping[int, Any], m: Manifest) -> str | None:
    extras = state if isinstance(state, StateDict) else StateDict()
    if extras.positions:
        return None
    origin = extras._origin
    for sequence, hashes in enumerate(_key_hashes(state, m)):
        is_suspect = np.zeros(len(hashes), bool)
        for keys in remembered():
            is_suspect |= keys.moved(hashes)
        if origin and origin.keys:
            # Here even keys that are no longer recognised are known to have come from a file.
            num_old = min(origin.lengths)
            is_suspect[:num_old] |= ~origin.keys.in_place(hashes[:num_old])
        if is_suspect.any():
            index = is_suspect.argmax()
            return f"key {index} of sequence {sequence} was not loaded at position {index}"
    return None


def keys_by_sequence(state: Mapping[int, Any], layer: int, m: Manifest) -> Iterator[NDArray]:
    """A layer's keys for each sequence, as [tokens, heads, head_dim], with any scales applied."""
    arrays = layer_arrays(state, layer, m)
    keys, scales = arrays["k_cache"], arrays.get("k_scale")
    for i, length in enumerate(m.seq_lens):
        if m.is_dense:
            yield keys[i, :, :length].swapaxes(0, 1)
            continue
        table = m.page_tables[i]
        pages = keys[table] if scales is None else dequantize(keys[table], scales[table])
        yield pages.reshape(-1, *keys.shape[2:])[:length]


def _key_hashes(state: Mapping[int, Any], m: Manifest) -> list[NDArray]:
    """Hashes one head of the last KV layer, where a key also depends on all earlier tokens."""
    return [hash_tokens(keys[:, 0]) for keys in keys_by_sequence(state, m.kv_layers[-1], m)]


def _digest(state: Mapping[int, Any], m: Manifest) -> int:
    hasher = xxhash.xxh3_64(repr((m.page_tables, m.tokens, m.positions, m.next_position)).encode())
    for i in range(m.num_layers):
        for array in layer_arrays(state, i, m).values():
            hasher.update(array.tobytes())
    return hasher.intdigest()


def _with_origin(state: StateDict, keys: KeyPositions | None) -> StateDict:
    m = describe(state)
    digest = _digest(state, m) if m.derived_from_tokens else 0
    lengths = tuple(m.seq_lens)
    state._origin = _Origin(digest, m.page_size, lengths, state.seq_lens, state.next_position, keys)
    return state


def _describe_for_copy(state: Mapping[int, Any]) -> Manifest:
    """As describe(), but changed KV no longer claims to follow from its tokens."""
    m = describe(state)
    if m.derived_from_tokens and isinstance(state, StateDict) and state._origin:
        m.derived_from_tokens = _digest(state, m) == state._origin.digest
    return m


def _without_layers(m: Manifest) -> StateDict:
    state = StateDict()
    state.seq_lens = m.seq_lens
    state.tokens = m.tokens
    state.positions = m.positions
    state.next_position = m.next_position
    state.chats = m.chats
    state.fingerprint = m.fingerprint
    state.derived_from_tokens = m.derived_from_tokens
    return state
