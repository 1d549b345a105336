"""Between a state dict and a transformers cache. These need PyTorch and transformers."""

from collections.abc import Mapping
from typing import Any

from kvrelay.state.arrays import to_torch
from kvrelay.state.manifest import require
from kvrelay.state.state_dict import StateDict, check_default_positions, describe, to_dense


def to_transformers(state: Mapping[int, Any], *, dtype: Any = None, device: Any = None) -> Any:
    """A DynamicCache of any state dict, padded on the left. Give it the model's dtype and device.

    The cache holds neither the padding's mask nor positions: see `next_inputs`.
    """
    from transformers import DynamicCache

    dense = to_dense(state)
    longest = max(dense.seq_lens)

    def pad_left(array: Any) -> Any:
        tensor = to_torch(array)
        padded = tensor.new_zeros(*tensor.shape[:2], longest, tensor.shape[3])
        for i, length in enumerate(dense.seq_lens):
            padded[i, :, longest - length :] = tensor[i, :, :length]
        return padded.to(device=device, dtype=dtype)

    cache = DynamicCache()
    for i in range(len(dense)):
        keys, values = dense.pop(i)
        cache.update(pad_left(keys), pad_left(values), i)
    return cache


def next_inputs(state: Mapping[int, Any], input_ids: Any) -> dict[str, Any]:
    """`input_ids` [batch, tokens] with their `position_ids` and `attention_mask`.

    For the model's first call with `to_transformers(state)`. Left to itself, transformers takes the
    cache's length for the next position, which is wrong after padding or an edit that left gaps.
    """
    import torch

    manifest = describe(state)
    check_default_positions(state, manifest)
    input_ids = torch.as_tensor(input_ids)
    require(
        input_ids.ndim == 2 and len(input_ids) == len(manifest.seq_lens),
        f"input_ids has the shape {list(input_ids.shape)}, not [{len(manifest.seq_lens)}, tokens]",
    )
    num_new, longest = input_ids.shape[1], max(manifest.seq_lens)
    padding = longest - torch.tensor(manifest.seq_lens)
    mask = torch.arange(longest + num_new) >= padding[:, None]
    positions = torch.tensor(manifest.next_position)[:, None] + torch.arange(num_new)
    return {
        "input_ids": input_ids,
        "position_ids": positions.to(input_ids.device),
        "attention_mask": mask.long().to(input_ids.device),
    }


def from_transformers(
    cache: Any, input_ids: Any = None, *, attention_mask: Any = None, position_ids: Any = None
) -> StateDict:
    """A dense state dict of a DynamicCache, without a fingerprint.

    The other arguments are [batch, tokens], and describe all the tokens in the cache. Those that
    the mask hides are left out. By default the ids are unknown, and positions count from 0.
    """
    import torch

    require(cache.get_seq_length() > 0, "the cache is empty")
    shape = (len(cache.layers[0].keys), int(cache.get_seq_length()))

    def per_token(name: str, values: Any) -> Any:
        tensor = torch.atleast_2d(torch.as_tensor(values)).cpu()
        require(tensor.shape == shape, f"{name} is {list(tensor.shape)}; the cache, {list(shape)}")
        return tensor

    mask = torch.ones(shape) if attention_mask is None else attention_mask
    is_kept = per_token("attention_mask", mask).bool()
    require(
        position_ids is not None or not bool((is_kept[:, 1:] & ~is_kept[:, :-1]).any()),
        "the mask hides tokens before others, so pass the position_ids that the model was given",
    )

    def kept(name: str, values: Any) -> list[list[int]]:
        if values is None:
            return []
        return [row[is_kept[i]].tolist() for i, row in enumerate(per_token(name, values))]

    state = StateDict()
    state.seq_lens = is_kept.sum(1).tolist()
    state.tokens = kept("input_ids", input_ids)
    state.positions = kept("position_ids", position_ids)

    def pad_right(tensor: Any) -> Any:
        padded = tensor.new_zeros(*tensor.shape[:2], max(state.seq_lens), tensor.shape[3])
        for i, length in enumerate(state.seq_lens):
            padded[i, :, :length] = tensor[i, :, is_kept[i]].detach()
        return padded

    for i, layer in enumerate(cache.layers):
        require(
            layer.keys.shape[2] == shape[1],
            f"layer {i} holds {layer.keys.shape[2]} slots for {shape[1]} tokens; give the model "
            "a plain DynamicCache(), which drops nothing for a sliding window",
        )
        state[i] = (pad_right(layer.keys), pad_right(layer.values))
    return state
