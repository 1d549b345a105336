"""Writes tests/data/state/v2 from docs/kv-state.md alone, without any of kvrelay's own code.

Layer 0 is recurrent, layers 1 and 2 have different heads, and layer 3 keeps nothing. Sequence 1 is
empty, and sequence 2 shares the first page of sequence 0. In the paged file, element i of the n-th
of the layers' tensors is 100 n + i + 1, except where it must be zero.
"""

import json
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import save_file

FOLDER = Path(__file__).resolve().parents[1] / "tests/data/state/v2"
SHAPES = {
    "layers.0.conv_state": (3, 2, 4),
    "layers.0.recurrent_state": (3, 2, 1, 3),
    "layers.1.k_cache": (2, 2, 2, 2),
    "layers.1.v_cache": (2, 2, 2, 2),
    "layers.2.k_cache": (2, 2, 1, 3),
    "layers.2.v_cache": (2, 2, 1, 3),
}

paged = {"seq_lens": np.array([3, 0, 2], "<i4"), "tokens": np.array([5, 6, 7, 5, 6], "<i4")}
dense = dict(paged)
paged |= {"kv_indptr": np.array([0, 2, 2, 3], "<i4"), "kv_indices": np.array([0, 1, 0], "<i4")}
for n, (name, shape) in enumerate(SHAPES.items()):
    values = 100 * n + 1 + np.arange(np.prod(shape)).reshape(shape)
    if name.endswith("state"):
        values[1] = 0
        paged[name] = dense[name] = values.astype("<f4")
    else:
        values[1, 1] = 0
        paged[name] = values.astype("<f2")
        slots = paged[name].reshape(4, *shape[2:])  # Slot 3 is zero, and serves as padding.
        dense[name] = slots[[[0, 1, 2], [3, 3, 3], [0, 1, 3]]].swapaxes(1, 2).copy()

# The dense file has only the metadata that is required, and the paged one has all of it.
FOLDER.mkdir(exist_ok=True)
required = {"version": "2", "num_layers": "4"}
save_file(dense, FOLDER / "dense.safetensors", required | {"format": "dense"})

fingerprint = {key: key for key in ("architecture", "shapes", "rope", "weights", "quantization")}
metadata = required | {"format": "paged", "batch_size": "3", "dtype": "f16", "kv_layout": "NHD"}
metadata |= {"page_size": "2", "next_free_page": "2", "derived_from_tokens": "true"}
metadata["fingerprint"] = json.dumps(fingerprint)
covered = {name: tensor.tobytes() for name, tensor in paged.items()}
covered["__metadata__"] = "".join(f"{k}\0{v}\0" for k, v in sorted(metadata.items())).encode()
metadata["checksums"] = json.dumps({k: xxhash.xxh3_64_hexdigest(v) for k, v in covered.items()})
save_file(paged, FOLDER / "paged.safetensors", metadata)
