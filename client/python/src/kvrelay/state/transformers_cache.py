"""Between a state dict and a transformers cache. These need PyTorch and transformers."""

from collections.abc import Mapping
from typing import Any

from kvrelay.state.arrays import to_torch
from kvrelay.state.layers import is_recurrent, recurrent_layer
from kvrelay.state.manifest import require
from kvrelay.state.recurrent_lengths import check_lengths
from kvrelay.state.state_dict import StateDict, check_default_positions, describe, to_dense


def new_transformers_cache(config: Any) -> Any:
    """An empty DynamicCache for a model with this config, which `from_transformers` can convert.

    It has the model's recurrent and shared layers, which a plain `DynamicCache()` lacks. Unlike
    `DynamicCache(config=config)`, it keeps the tokens that have left a sliding window.
    """
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    cache = DynamicCache(config=config)
    for i, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[i] = DynamicLayer()
    return cache


def to_transformers(state: Mapping[int, Any], *, dtype: Any = None, device: Any = None) -> Any:
    """A DynamicCache of any state dict, padded on the left. Give it the model's dtype and device.

    The cache holds neither the padding's mask nor positions: see `next_inputs`.
    """
    from transformers import DynamicCache, cache_utils

    dense = to_dense(state)
    check_lengths(dense, describe(dense))
    longest = max(dense.seq_lens)

    def pad_left(array: Any) -> Any:
        tensor = to_torch(array)
        padded = tensor.new_zeros(*tensor.shape[:2], longest, tensor.shape[3])
        for i, length in enumerate(dense.seq_lens):
            padded[i, :, longest - length :] = tensor[i, :, :length]
        return padded.to(device=device, dtype=dtype)

    cache = DynamicCache()
    for i in range(len(dense)):
        layer = dense.pop(i)
        if layer is None:
            cache.layers.append(cache_utils.DummyLayer())
        elif is_recurrent(layer):
            cache.layers.append(_to_linear_attention(layer, longest, dtype, device))
        else:
            cache.update(*map(pad_left, layer), i)
    return cache


def next_inputs(state: Mapping[int, Any], input_ids: Any) -> dict[str, Any]:
    """`input_ids` [batch, tokens] with their `position_ids` and `attention_mask`.

    For the model's first call with `to_transformers(state)`. Left to itself, transformers takes the
    cache's length for the next position, which is wrong after padding or an edit that left gaps.
    """
    import torch

    manifest = describe(state)
    check_lengths(state, manifest)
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
    keys = [layer.keys for layer in cache.layers if _has_keys(layer)]
    require(keys, "none of the cache's layers has keys and values")
    shape = (len(keys[0]), int(cache.get_seq_length()))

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
        if hasattr(layer, "recurrent_states"):
            state[i] = _from_linear_attention(layer, i, is_kept)
        elif _has_keys(layer):
            require(
                layer.keys.shape[2] == shape[1],
                f"layer {i} holds {layer.keys.shape[2]} slots for {shape[1]} tokens; give the "
                "model kvrelay.new_transformers_cache(model.config), which drops nothing for a "
                "sliding window",
            )
            state[i] = (pad_right(layer.keys), pad_right(layer.values))
        else:
            state[i] = None
    return state


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


# transformers keeps a convolution's inputs as [batch, channels, kernel]. The oldest column is never
# read again, so a state dict has only the others, as [batch, kernel - 1, channels].


def _to_linear_attention(layer: Mapping[str, Any], num_tokens: int, dtype: Any, device: Any) -> Any:
    import torch
    from transformers.cache_utils import LinearAttentionLayer

    conv = torch.nn.functional.pad(to_torch(layer["conv_state"]).transpose(1, 2), (1, 0))
    result = LinearAttentionLayer()
    result.update_conv_state(conv.to(device=device, dtype=dtype))
    # The matrices are float32 whatever the model's type is.
    result.update_recurrent_state(to_torch(layer["recurrent_state"]).to(device=device))
    # update_conv_state() took the columns for all the tokens so far.
    result.cumulative_length_linear.fill_(num_tokens)
    return result


def _from_linear_attention(layer: Any, i: int, is_kept: Any) -> dict[str, Any]:
    import torch

    require(
        layer.number_of_states == 1
        and layer.recurrent_states[0] is not None
        and not _has_keys(layer),
        f"layer {i} is a {type(layer).__name__} that a state dict cannot hold: a recurrent layer "
        "must have one convolution state, one recurrent state, and no keys",
    )
    # Padding before the first token leaves the state at zero. Later padding changes it.
    require(
        not bool((is_kept[:, :-1] & ~is_kept[:, 1:]).any()),
        f"the mask hides tokens after others, and they cannot be taken out of layer {i}'s "
        "recurrent state; pad a hybrid's batch on the left only",
    )
    # A cache that records its past, for speculation, has more columns or fewer than the kernel.
    columns = layer.conv_states[0].detach().float()
    num_rows = layer.conv_kernel_size[0] - 1
    conv = torch.nn.functional.pad(columns, (num_rows, 0))[..., columns.shape[2] :]
    matrices = layer.recurrent_states[0].detach().to(torch.float32, copy=True)
    return recurrent_layer(conv.transpose(1, 2).contiguous(), matrices)
