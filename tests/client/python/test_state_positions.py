"""Caches that outside code has cut. The worker's own edits say what the answers must be."""

import os

import numpy as np
import pytest

import kvrelay
from harness.calls import GREEDY, ids
from kvrelay.state import wire
from kvrelay.state.file import open_file

# Of 64 tokens in frames of 16, the first frame and the last.
KEPT = [*range(16), *range(48, 64)]


def load(path):
    return kvrelay.load_state_dict(path, tensors="numpy")


def cut(state, indices=KEPT):
    """As outside code does it: bare tensors in a new dict."""
    if isinstance(state[0], tuple):
        return {i: tuple(x[:, :, indices] for x in pair) for i, pair in state.items()}
    tables = [[table[0], table[-1]] for table in state[0]["page_indices_per_request"]]
    changes = {"page_indices_per_request": tables, "seq_lens": [32] * len(tables)}
    return {i: layer | changes for i, layer in state.items()}


def answer(session):
    return session.generate([9], **GREEDY, logprobs=0).choices


@pytest.fixture
def original(session, path):
    session.append(ids(64))
    session.save(path, dense=True)
    return load(path)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("has_a_gap", [False, True])
def test_a_cut_cache_with_carried_positions_answers_as_the_workers_own_edit(
    client, session, path, dense, has_a_gap
):
    session.append(ids(69 if has_a_gap else 64))
    if has_a_gap:
        session.remove(7, 12)
    session.save(path, dense=dense)
    original = load(path)
    kvrelay.save_state_dict(kvrelay.carry_positions(original, cut(original)), path)
    [imported] = client.import_sessions(path)

    session.remove(16, 48)
    assert imported.contents() == session.contents()
    assert answer(imported) == answer(session)


def test_positions_are_carried_for_a_padded_batch_whose_rows_were_reordered(client, session, path):
    session.append(ids(30))
    other = client.create_session()
    other.append(ids(20, first=500))
    client.export_sessions([session, other], path, dense=True)
    original = load(path)
    indices = [*range(4), *range(10, 25)]
    edited = {i: (k[::-1], v[::-1]) for i, (k, v) in cut(original, indices).items()}
    carried = kvrelay.carry_positions(original, edited)
    assert carried.positions == [indices[:14], indices]
    assert carried.tokens == [[500 + i for i in indices[:14]], [10 + i for i in indices]]
    assert carried.next_position == [20, 25]


def test_changed_keys_need_the_indices_that_were_kept(original):
    halved = {i: (k / 2, v) for i, (k, v) in cut(original).items()}
    with pytest.raises(kvrelay.InvalidArgumentError, match="pass kept="):
        kvrelay.carry_positions(original, halved)
    assert kvrelay.carry_positions(original, halved, kept=[np.array(KEPT)]).positions == [KEPT]
    for wrong in [KEPT[1:]], [KEPT[::-1]], [[*KEPT[1:], 64]], [KEPT, KEPT]:
        with pytest.raises(kvrelay.InvalidArgumentError, match="kept"):
            kvrelay.carry_positions(original, halved, kept=wrong)


def test_layers_that_were_cut_differently_are_refused(original):
    edited = cut(original) | {1: cut(original, list(range(32)))[1]}
    with pytest.raises(kvrelay.InvalidArgumentError, match="keys of sequence 0"):
        kvrelay.carry_positions(original, edited)


def test_the_text_of_a_chat_does_not_outlive_a_cut(session, path):
    session.add_turn("The password is swordfish.", "A page holds the keys of sixteen tokens.")
    session.save(path, dense=True)
    assert b"swordfish" in path.read_bytes()
    original = load(path)
    kvrelay.save_state_dict(kvrelay.carry_positions(original, cut(original, [0, -1])), path)
    assert b"swordfish" not in path.read_bytes()


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("wrap", [dict, kvrelay.StateDict, kvrelay.to_dense])
def test_bare_cut_tensors_are_not_numbered_from_zero(session, path, dense, wrap):
    session.append(ids(64))
    session.save(path, dense=dense)
    edited = wrap(cut(load(path)))
    with pytest.raises(kvrelay.InvalidArgumentError, match="key 16 .*carry_positions"):
        kvrelay.save_state_dict(edited, path)


@pytest.mark.parametrize("factor", [1, 2])
def test_emptying_the_positions_of_a_cut_state_dict_does_not_restart_them(original, path, factor):
    original.update({i: (k * factor, v) for i, (k, v) in cut(original).items()})
    with pytest.raises(kvrelay.InvalidArgumentError, match="carry_positions"):
        kvrelay.save_state_dict(original, path)
    original.seq_lens, original.tokens, original.positions, original.next_position = [], [], [], []
    with pytest.raises(kvrelay.InvalidArgumentError, match="carry_positions"):
        kvrelay.save_state_dict(original, path)


def test_bare_tensors_that_lost_only_their_end_still_count_from_zero(original, path):
    kvrelay.save_state_dict(cut(original, list(range(40))), path)
    assert load(path).positions == [list(range(40))]


def test_a_file_that_changes_after_it_was_checked_is_not_sent(original, path):
    with open_file(path) as file, path.open("r+b") as writer:
        chunks = wire.read_chunks(file)
        next(chunks)
        writer.seek(-64, os.SEEK_END)
        writer.write(bytes(64))
        writer.flush()
        with pytest.raises(kvrelay.DataLossError, match="changed while"):
            list(chunks)
