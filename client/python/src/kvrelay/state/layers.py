"""One layer of a state dict in memory. StateDict describes the forms that it may have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvrelay._requests import as_list
from kvrelay.state.arrays import is_torch, to_numpy, to_torch
from kvrelay.state.manifest import Manifest, require
from kvrelay.state.safetensors import NUMPY_TYPES, NDArray
from kvrelay.state.shapes import RECURRENT_KINDS, KvShape, LayerShape, RecurrentShape

_PAGED_KEYS = ("k_cache", "v_cache", "page_indices_per_request", "seq_lens")


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, Mapping) and any(kind in layer for kind in RECURRENT_KINDS)


def recurrent_layer(conv_state: Any, recurrent_state: Any) -> dict[str, Any]:
    return {"format": "recurrent", "conv_state": conv_state, "recurrent_state": recurrent_state}


def keys_of(layer: Any) -> Any:
    """The keys of a paged or a dense layer."""
    if isinstance(layer, Mapping):
        missing = [key for key in _PAGED_KEYS if key not in layer]
        require(not missing, f"a paged layer lacks {', '.join(missing)}")
        return layer["k_cache"]
    require(len(layer) == 2, "a dense layer is a pair (k, v)")
    return layer[0]


def page_tables_of(layer: Mapping[str, Any]) -> tuple[list[int], list[list[int]]]:
    """A paged layer's lengths and page tables."""
    return as_list(layer["seq_lens"]), [as_list(t) for t in layer["page_indices_per_request"]]


def shape_of(layer: Any, i: int) -> LayerShape:
    """The shape of layer i, going by its keys or by its recurrent state."""
    if layer is None:
        return None
    if is_recurrent(layer):
        require(
            all(kind in layer for kind in RECURRENT_KINDS) and "k_cache" not in layer,
            f"layer {i} is recurrent, so it needs conv_state and recurrent_state, and no k_cache",
        )
        conv, matrices = (tuple(layer[kind].shape) for kind in RECURRENT_KINDS)
        require(
            (len(conv), len(matrices)) == (3, 4),
            f"layer {i}'s conv_state and recurrent_state have the shapes {list(conv)} and "
            f"{list(matrices)}, not three and four dimensions",
        )
        return RecurrentShape.of_tensors(conv, matrices)
    shape = tuple(keys_of(layer).shape)
    require(len(shape) == 4, f"layer {i}'s keys have the shape {list(shape)}, not four dimensions")
    return KvShape(num_heads=shape[2 if isinstance(layer, Mapping) else 1], head_dim=shape[3])


def make_layer(m: Manifest, i: int, arrays: dict[str, Any]) -> Any:
    """Layer i, from its tensors as a file holds them."""
    shape = m.layers[i]
    if shape is None:
        return None
    if isinstance(shape, RecurrentShape):
        return recurrent_layer(**arrays)
    if m.is_dense:
        return tuple(arrays.values())
    return {
        **_paged_scalars(m, shape),
        **arrays,
        "page_indices_per_request": [list(table) for table in m.page_tables],
        "seq_lens": list(m.seq_lens),
    }


def layer_arrays(state: Mapping[int, Any], i: int, m: Manifest) -> dict[str, NDArray]:
    """Layer i's tensors as a file holds them. Raises unless the layer agrees with `m`."""
    layer, shape = state[i], m.layers[i]
    if isinstance(shape, KvShape):
        arrays = _kv_arrays(layer, i, shape, m)
    else:
        arrays = {kind: to_numpy(layer[kind]) for kind in m.tensor_kinds(i)}
    for kind, array in arrays.items():
        dtype, extents = NUMPY_TYPES[m.file_type(kind)], m.file_shape(i, kind)
        require(
            (array.dtype, array.shape) == (dtype, extents),
            f"layer {i}'s {kind} is {array.dtype} {list(array.shape)}, not {dtype} {list(extents)}",
        )
    return arrays


def dense_layer(state: Mapping[int, Any], i: int, m: Manifest) -> Any:
    """Layer i as a dense state dict has it, in new tensors of the same library."""
    layer, arrays = state[i], layer_arrays(state, i, m)
    if layer is None:
        return None
    if is_recurrent(layer):
        pair = [without_stray_states(array, m) for array in arrays.values()]
    elif m.is_dense:
        pair = [array.copy() for array in arrays.values()]
    else:
        pair = [_unpage(m, arrays[f"{x}_cache"], arrays.get(f"{x}_scale")) for x in "kv"]
    if is_torch(layer["conv_state"] if is_recurrent(layer) else keys_of(layer)):
        pair = [to_torch(array) for array in pair]
    return recurrent_layer(*pair) if is_recurrent(layer) else tuple(pair)


def without_stray_states(array: NDArray, m: Manifest) -> NDArray:
    """A copy of a recurrent layer's tensor, with zeros for the sequences that are empty."""
    array = array.copy()
    array[np.array(m.seq_lens) == 0] = 0
    return array


def dequantize(codes: NDArray, scales: NDArray) -> NDArray:
    """The float32 values of int8 or fp8 heads, which have one scale each."""
    values: NDArray = codes.astype(np.float32) * scales[..., None]
    return values


def _kv_arrays(layer: Any, i: int, shape: KvShape, m: Manifest) -> dict[str, NDArray]:
    first, kinds = m.first_kv_layer, m.tensor_kinds(i)
    require(
        isinstance(layer, Mapping) != m.is_dense, f"layer {i} is not {m.format} like layer {first}"
    )
    if m.is_dense:
        return {kind: to_numpy(x) for kind, x in zip(kinds, layer, strict=True)}
    for key, value in _paged_scalars(m, shape).items():
        require(layer.get(key, value) == value, f"layer {i}'s {key} should be {value}")
    require(
        page_tables_of(layer) == (m.seq_lens, m.page_tables),
        f"layer {i}'s seq_lens or page tables differ from layer {first}'s",
    )
    require(all(kind in layer for kind in kinds), f"layer {i} lacks its {m.dtype} scales")
    return {kind: to_numpy(layer[kind][: m.num_pages]) for kind in kinds}


def _paged_scalars(m: Manifest, shape: KvShape) -> dict[str, Any]:
    return {
        "format": "paged",
        "batch_size": len(m.seq_lens),
        "num_heads": shape.num_heads,
        "head_dim": shape.head_dim,
        "page_size": m.page_size,
        "kv_layout": "NHD",
        "next_free_page": m.num_pages,
    }


def _unpage(m: Manifest, pages: NDArray, scales: NDArray | None) -> NDArray:
    if scales is not None:
        pages = dequantize(pages, scales)
    _, _, num_heads, head_dim = pages.shape
    dense = np.zeros((len(m.seq_lens), num_heads, max(m.seq_lens), head_dim), pages.dtype)
    for row, table, length in zip(dense, m.page_tables, m.seq_lens, strict=True):
        row[:, :length] = pages[table].reshape(-1, num_heads, head_dim)[:length].swapaxes(0, 1)
    return dense
