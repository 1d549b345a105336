"""How Qwen3.5's text model, a Gated DeltaNet hybrid, differs in GGUF from its checkpoint."""

from typing import Any

import numpy as np

from .models import Config


def with_defaults(config: Config, rope: Config) -> Config:
    types = config.get("layer_types", [])
    period = config.get("full_attention_interval", 4)
    if "full_attention" in types:
        period = types.index("full_attention") + 1
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
    return config | {"full_attention_interval": period, "partial_rotary_factor": share}


def requirements(config: Config) -> list[tuple[str, object, list[Any]]]:
    """Each setting that GGUF restricts, with its value and the values that are converted."""
    # ik_llama.cpp reads only the period of the attention layers, not a list of them.
    periodic = [
        "linear_attention" if (i + 1) % config["full_attention_interval"] else "full_attention"
        for i in range(config["num_hidden_layers"])
    ]
    return [
        ("layer_types", config.get("layer_types", periodic), [periodic]),
        ("linear_value_head_dim", config["linear_value_head_dim"], [config["linear_key_head_dim"]]),
    ]


def add_settings(writer: Any, config: Config) -> None:
    num_rotated = int(config["head_dim"] * config["partial_rotary_factor"])
    writer.add_rope_dimension_count(num_rotated)
    # These share the frequencies among time, height and width. Text has the same position on all
    # three, so any shares give the same angles.
    num_pairs = num_rotated // 2
    writer.add_rope_dimension_sections([len(range(i, num_pairs, 3)) for i in range(3)] + [0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    # GGUF reuses the keys of Mamba.
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def converted(name: str, values: Any, config: Config) -> Any:
    """The values that GGUF holds for the checkpoint's tensor of that name."""
    _, is_recurrent, module = name.removesuffix(".weight").partition(".linear_attn.")
    if not is_recurrent:
        # The checkpoint stores a norm's scale less one, except within a recurrence.
        return values.astype(np.float32) + 1 if name.endswith("norm.weight") else values

    # In the checkpoint, value heads that share a key head are neighbours. In GGUF, value head i
    # has key head i modulo their number.
    num_key_heads, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = np.arange(config["linear_num_value_heads"]).reshape(num_key_heads, -1).T.ravel()
    channels = (dim * heads[:, None] + np.arange(dim)).ravel()
    first_value = 2 * num_key_heads * config["linear_key_head_dim"]
    qkv_channels = np.concatenate([np.arange(first_value), first_value + channels])
    match module:
        case "in_proj_qkv":
            return values[qkv_channels]
        case "conv1d":
            return values[qkv_channels, 0]
        case "in_proj_z":
            return values[channels]
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            return values[heads]
        case "A_log":
            return -np.exp(values[heads].astype(np.float32))
        case "out_proj":
            return values.take(channels, axis=1)
    return values
