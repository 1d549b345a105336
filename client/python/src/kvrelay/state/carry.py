"""Gives a cache that outside code has cut the positions and the tokens of its original."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvrelay._requests import as_list
from kvrelay.errors import InvalidArgumentError
from kvrelay.options import Array
from kvrelay.state.key_positions import hash_tokens
from kvrelay.state.manifest import Manifest, require
from kvrelay.state.recurrent_lengths import CANNOT_BE_CUT
from kvrelay.state.state_dict import StateDict, describe, keys_by_sequence


def carry_positions(
    original: StateDict,
    edited: Mapping[int, Any],
    *,
    kept: Sequence[Sequence[int] | Array] | None = None,
) -> StateDict:
    """The layers of `edited`, with the positions, tokens and fingerprint that they had before.

    `edited` is a dense or paged cache made by dropping tokens or sequences from `original`. The
    tokens that stayed are recognised by their keys. If the keys were changed too, `kept` lists for
    each sequence the indices of those tokens in the same sequence of `original`. The keys must not
    have been rotated to other positions. Chats are left out, as they hold the text that was cut.

    A hybrid, which has recurrent layers, may lose whole sequences but no tokens.
    """
    require(
        isinstance(original, StateDict) and original is not edited,
        "original must be the state dict as load_state_dict returned it; "
        "if you edited it in place, load the file again",
    )
    before = describe(original)
    result = StateDict(edited)
    after = describe(result)
    if kept is None:
        hashes = _hashes(result, after, skips_padding=True)
        sources = _match(_hashes(original, before), hashes, bool(before.recurrent_layers))
    else:
        sources = _check_kept([as_list(indices) for indices in kept], before, after)

    for sequence, indices in sources:
        require(
            not before.recurrent_layers or len(indices) in (0, before.seq_lens[sequence]),
            f"tokens were cut out of sequence {sequence} of a hybrid, but {CANNOT_BE_CUT}",
        )
        positions = [before.positions[sequence][i] for i in indices]
        # A sequence that has lost its end goes on from its new end, as after a truncation.
        has_its_end = indices[-1:] == [before.seq_lens[sequence] - 1]
        following = positions[-1] + 1 if positions else 0
        result.seq_lens.append(len(indices))
        result.tokens.append([before.tokens[sequence][i] for i in indices])
        result.positions.append(positions)
        result.next_position.append(before.next_position[sequence] if has_its_end else following)
    result.fingerprint = before.fingerprint
    return result


def _hashes(state: StateDict, m: Manifest, skips_padding: bool = False) -> list[list[int]]:
    """For each token of each sequence, a hash of its keys in all layers."""
    hashes = [np.zeros(length, np.uint64) for length in m.seq_lens]
    lengths = [0 if skips_padding and m.is_dense else length for length in m.seq_lens]
    for layer in m.kv_layers:
        for i, keys in enumerate(keys_by_sequence(state, layer, m)):
            hashes[i] = hashes[i] * np.uint64(31) + hash_tokens(keys)
            # Bare dense tensors do not say how long each row is, but their padding is zeros.
            used = np.flatnonzero((keys != 0).any(axis=(1, 2)))
            lengths[i] = max(lengths[i], int(used.max(initial=-1)) + 1)
    return [each[:length].tolist() for each, length in zip(hashes, lengths, strict=True)]


def _match(
    original: list[list[int]], edited: list[list[int]], prefers_whole: bool
) -> list[tuple[int, list[int]]]:
    """For each edited sequence, the original one that it is from, and its tokens' indices there."""
    sources = []
    for row, hashes in enumerate(edited):
        # Forks may all fit, so the sequence of the same number is tried first.
        candidates = sorted(range(len(original)), key=row.__ne__)
        if prefers_whole:  # A short fork would otherwise pass for its parent with tokens cut out.
            candidates = [i for i in candidates if original[i] == hashes] or candidates
        for sequence in candidates:
            if (indices := _find_in_order(hashes, original[sequence])) is not None:
                sources.append((sequence, indices))
                break
        else:
            raise InvalidArgumentError(
                f"the keys of sequence {row} are not, in order, some of an original sequence's; "
                "if they were changed too, pass kept=, the indices of the tokens that stayed"
            )
    return sources


def _find_in_order(wanted: list[int], among: list[int]) -> list[int] | None:
    indices: list[int] = []
    try:
        for value in wanted:
            indices.append(among.index(value, indices[-1] + 1 if indices else 0))
    except ValueError:
        return None
    return indices


def _check_kept(
    kept: list[list[int]], before: Manifest, after: Manifest
) -> list[tuple[int, list[int]]]:
    require(
        len(kept) == len(before.seq_lens) == len(after.seq_lens),
        f"kept has {len(kept)} lists, for {len(before.seq_lens)} original sequences "
        f"and {len(after.seq_lens)} edited ones",
    )
    for i, (indices, length) in enumerate(zip(kept, before.seq_lens, strict=True)):
        require(
            indices == sorted(set(indices)) and all(0 <= index < length for index in indices),
            f"kept[{i}] must ascend from 0 and stay below the original's length, {length}",
        )
    lengths = [len(indices) for indices in kept]
    require(
        max(lengths) == after.padded_length if after.is_dense else lengths == after.seq_lens,
        f"kept has the lengths {lengths}, but the edited cache has {after.seq_lens}",
    )
    return list(enumerate(kept))
