"""Recognises loaded keys wherever they turn up later.

A key is stored with its position already applied, by RoPE or by a position embedding. Outside code
that cuts a cache returns bare tensors, and numbering those from 0 would give wrong answers without
any error. So the positions of recently loaded keys are remembered, by a hash of each key.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
import xxhash

from kvrelay.state.safetensors import NDArray

_NUM_REMEMBERED_FILES = 16
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_tokens(keys: NDArray) -> NDArray:
    """A hash for each token of `keys`, [tokens, ...]. Widening the keys' type leaves it alone."""
    rows = np.ascontiguousarray(keys, np.float32)
    return np.array([xxhash.xxh3_64_intdigest(row.data) for row in rows], np.uint64)


class KeyPositions:
    """The positions of a state dict's keys, in 16 bytes a token. Immutable."""

    def __init__(self, hashes: Sequence[NDArray], positions: Sequence[Sequence[int]]) -> None:
        """Both have an entry for each sequence."""
        joined = np.concatenate(hashes)
        pairs = np.concatenate([_pairs(h, p) for h, p in zip(hashes, positions, strict=True)])
        self._pairs, firsts = np.unique(pairs, return_index=True)
        # A key that was seen at several positions, such as one of zeros, says nothing.
        distinct, counts = np.unique(joined[firsts], return_counts=True)
        self._telling = distinct[counts == 1]

    def in_place(self, hashes: NDArray) -> NDArray:
        """For each key of a sequence, whether its index is the position that it had here."""
        return np.isin(_pairs(hashes, range(len(hashes))), self._pairs)

    def moved(self, hashes: NDArray) -> NDArray:
        """For each key of a sequence, whether it is known here, at a position not its index."""
        return np.asarray(np.isin(hashes, self._telling) & ~self.in_place(hashes))


_recent: deque[KeyPositions] = deque(maxlen=_NUM_REMEMBERED_FILES)


def remember(keys: KeyPositions) -> None:
    _recent.append(keys)


def remembered() -> list[KeyPositions]:
    return list(_recent)


def _pairs(hashes: NDArray, positions: Sequence[int]) -> NDArray:
    return np.asarray(hashes + np.array(positions, np.uint64) * _ODD_MULTIPLIER)
