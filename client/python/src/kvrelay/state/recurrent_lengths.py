"""Notices when tokens were cut out of a hybrid's cache.

A recurrent state sums up every token of its sequence, and none can be taken out of it again. Code
that cuts the keys and values and leaves the state would get wrong answers without any error. So the
lengths of recently loaded sequences are remembered, by a hash of their recurrent state.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from kvrelay.state.layers import layer_arrays
from kvrelay.state.manifest import Manifest, require

CANNOT_BE_CUT = (
    "a recurrent state sums up all the tokens of its sequence, and none can be taken out of it; "
    "compute the cache again from the tokens that should stay"
)

_NUM_REMEMBERED_FILES = 16
_recent: deque[set[tuple[int, int]]] = deque(maxlen=_NUM_REMEMBERED_FILES)  # (hash, length)


def remember_lengths(state: Mapping[int, Any], m: Manifest) -> None:
    if m.recurrent_layers:
        _recent.append({(digest, m.seq_lens[i]) for i, digest in _state_hashes(state, m)})


def check_lengths(state: Mapping[int, Any], m: Manifest) -> None:
    """Raises if a sequence has a recurrent state that was loaded with another length."""
    if not m.recurrent_layers:
        return
    lengths: dict[int, set[int]] = {}
    for digest, length in set().union(*_recent):
        lengths.setdefault(digest, set()).add(length)
    for sequence, digest in _state_hashes(state, m):
        length = m.seq_lens[sequence]
        loaded = lengths.get(digest, {length})
        require(
            length in loaded,
            f"sequence {sequence} has {length} tokens, but its recurrent state was loaded with "
            f"{max(loaded)}: {CANNOT_BE_CUT}",
        )


def _state_hashes(state: Mapping[int, Any], m: Manifest) -> Iterator[tuple[int, int]]:
    """Yields (sequence, hash of its last recurrent layer), for the sequences that have a state."""
    matrices = layer_arrays(state, m.recurrent_layers[-1], m)["recurrent_state"]
    for sequence, length in enumerate(m.seq_lens):
        if length and matrices[sequence].any():
            yield sequence, xxhash.xxh3_64_intdigest(matrices[sequence].tobytes())
