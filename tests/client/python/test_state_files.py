"""State-dict files: to and from workers, memory and the kvrelay command."""

import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import kvrelay
from harness.calls import GREEDY, command_json, ids, user
from harness.paths import DATA, TINY
from harness.workers import client_of
from kvrelay._proto import message_class
from kvrelay.state import transfer, wire
from kvrelay.state.file import open_file

FORMS = [
    {},
    {"page_size": 5, "dtype": "f32"},
    {"dtype": "bf16"},
    {"page_size": 7, "dtype": "int8"},
    {"page_size": 7, "dtype": "fp8"},
    {"dense": True},
    {"dense": True, "dtype": "bf16"},
]


def load(path):
    return kvrelay.load_state_dict(path, tensors="numpy")


def stacked(state):
    """[layer, k or v, batch, heads, tokens, head_dim]"""
    return np.array(list(kvrelay.to_dense(state).values()), np.float32)


def assert_same(path, other):
    a, b = load(path), load(other)
    assert vars(a) | {"_origin": None} == vars(b) | {"_origin": None}
    np.testing.assert_equal(dict(a), dict(b))


def save_forks(path, lengths, **metadata):
    """A file without checksums, whose sequences all lie in one page."""
    kv = np.ones((1, max(lengths), 1, 1), np.float16)
    tensors = {
        "seq_lens": np.array(lengths),
        "kv_indptr": np.arange(len(lengths) + 1),
        "kv_indices": np.zeros(len(lengths), int),
        "layers.0.k_cache": kv,
        "layers.0.v_cache": kv,
    }
    safetensors.numpy.save_file(tensors, path, {"format": "paged", "version": "1", **metadata})


@pytest.fixture
def family(client, session):
    """A chat, a shorter fork, a fork with a gap, and an empty session."""
    session.add_turn("Qu'est-ce que 海?", "A page holds the keys and values of sixteen tokens.")
    gapped = session.fork()
    gapped.remove(20, 27)
    return [session, session.fork(length=19), gapped, client.create_session()]


def test_a_paged_layer_has_the_documented_keys_and_stores_shared_pages_once(client, session, path):
    session.append(ids(40))
    client.export_sessions([session, session.fork(length=32)], path)
    state = load(path)
    layer = dict(state[2])
    assert list(state) == [0, 1, 2]
    assert layer.pop("k_cache").shape == layer.pop("v_cache").shape == (3, 16, 2, 32)
    assert layer == {
        "format": "paged",
        "batch_size": 2,
        "num_heads": 2,
        "head_dim": 32,
        "page_size": 16,
        "kv_layout": "NHD",
        "page_indices_per_request": [[0, 1, 2], [0, 1]],
        "seq_lens": [40, 32],
        "next_free_page": 3,
    }
    assert state.tokens == [ids(40), ids(32)]
    assert state.fingerprint == client.model_info().fingerprint
    theirs = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(theirs["layers.2.v_cache"], state[2]["v_cache"])


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_form_holds_the_same_sessions(client, family, tmp_path, form):
    exact, exported, saved = (tmp_path / name for name in "abc")
    client.export_sessions(family, exact, dense=True, dtype="f32")
    client.export_sessions(family, exported, **form)
    expected = stacked(load(exact))
    tolerance = {"bf16": 0.005, "int8": 0.005, "fp8": 1 / 28}.get(form.get("dtype"), 0) * abs(
        expected
    ).max()
    np.testing.assert_allclose(stacked(load(exported)), expected, rtol=0, atol=tolerance)

    kvrelay.save_state_dict(load(exported).copy(), saved)
    assert saved.read_bytes() == exported.read_bytes()

    imported = client.import_sessions(saved, list("wxyz"), ttl_seconds=99)
    assert [(s.info().name, s.info().ttl_seconds) for s in imported] == [(x, 99) for x in "wxyz"]
    for old, new in zip(family, imported, strict=True):
        assert new.contents() == old.contents()
        assert new.generate(user("Hi"), **GREEDY).text == old.generate(user("Hi"), **GREEDY).text


@pytest.mark.parametrize("dense", [False, True])
def test_an_empty_session_and_a_gap_at_the_end_survive(session, path, dense):
    session.save(path, dense=dense)
    kvrelay.save_state_dict(load(path), path)
    session.append(ids(20))
    assert session.load(path, replace=True).tokens == 0
    session.append(ids(20))
    session.gather([0, 1, 2])
    session.save(path, dense=dense)
    session.clear()
    assert session.load(path).next_position == 20


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_files_cross_between_python_and_the_command(client, target, family, tmp_path, form):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    flags = [
        "--format=dense" if key == "dense" else f"--{key.replace('_', '-')}={value}"
        for key, value in form.items()
    ]
    client.export_sessions(family, ours, **form)
    command_json(target, "session", "export", *(session.id for session in family), theirs, *flags)
    assert_same(ours, theirs)

    command_json(target, "session", "import", *"wxyz", ours)
    client.export_sessions([client.find_session(name) for name in "wxyz"], theirs, dense=True)
    imported = client.import_sessions(ours)
    client.export_sessions(imported, ours, dense=True)
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["paged", "dense", "int8"])
def test_the_samples_of_version_1_are_written_back_as_they_were(name, path):
    sample = DATA / f"state/v1/{name}.safetensors"
    kvrelay.save_state_dict(load(sample), path)
    theirs, ours = (dict(safetensors.deserialize(file.read_bytes())) for file in (sample, path))
    assert ours == theirs
    assert_same(path, sample)


def test_the_result_of_a_prefill_worker_is_what_a_session_holds(session, prefill_target, tmp_path):
    session.append(ids(300))
    session.save(tmp_path / "session")
    kvrelay.save_prefill(prefill_target, ids(300), tmp_path / "prefill")
    assert_same(tmp_path / "prefill", tmp_path / "session")
    with pytest.raises(kvrelay.InvalidArgumentError, match="5000"):
        kvrelay.save_prefill(prefill_target, [5000], tmp_path / "refused")


@pytest.mark.parametrize("dense", [False, True])
def test_a_plain_dict_is_imported_on_trust(session, path, dense):
    session.append(ids(20))
    session.save(path, dense=dense)
    expected = session.generate([9], **GREEDY, logprobs=0).choices
    kvrelay.save_state_dict(dict(load(path)), path)
    with pytest.raises(kvrelay.FailedPreconditionError, match="fingerprint"):
        session.load(path, replace=True)
    session.load(path, trust_geometry=True, replace=True)
    assert session.contents().token_ids == [-1] * 20
    assert session.generate([9], **GREEDY, logprobs=0).choices == expected


def test_spare_pages_are_left_out_and_unused_slots_are_zeroed(path):
    pool = np.ones((9, 4, 1, 2), np.float16)
    layer = {"page_indices_per_request": [[2, 0]], "seq_lens": [5], "next_free_page": 3}
    kvrelay.save_state_dict({0: {**layer, "k_cache": pool, "v_cache": pool}}, path)
    assert load(path)[0]["k_cache"][:, :, 0, 0].tolist() == [[1, 0, 0, 0], [0] * 4, [1] * 4]
    assert pool.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop(1), "keys are 0, 1, 2"),
        (lambda s: s.tokens[0].pop(), "tokens"),
        (lambda s: s.positions[0].reverse(), "ascend"),
        (lambda s: s[2].update(kv_layout="HND"), "layer 2's kv_layout"),
        (lambda s: s[2].update(seq_lens=[19]), "layer 2's seq_lens"),
        (lambda s: s[2].update(v_cache=s[2]["v_cache"].astype(float)), "layer 2's v_cache"),
        (lambda s: s[0].update(page_indices_per_request=[[0, 2]]), "page table"),
    ],
)
def test_a_state_dict_that_contradicts_itself_leaves_the_old_file(session, path, change, message):
    session.append(ids(20))
    session.save(path)
    before, state = path.read_bytes(), load(path)
    change(state)
    with pytest.raises(kvrelay.InvalidArgumentError, match=message):
        kvrelay.save_state_dict(state, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda b: b[:-1], kvrelay.DataLossError, "ends within layers.2.v_cache"),
        (lambda b: b[:50], kvrelay.DataLossError, "ends within its header"),
        (lambda b: b[:-1] + b"\1", kvrelay.DataLossError, "layers.2.v_cache fails"),
        (lambda b: b.replace(b'"true"', b'"null"'), kvrelay.DataLossError, "__metadata__"),
        (lambda b: b.replace(b"checksums", b"checksumz"), kvrelay.DataLossError, "no checksums"),
        (lambda b: b.replace(b'ion":"1', b'ion":"3'), kvrelay.FailedPreconditionError, "version"),
        (lambda b: b"Dear committee,", kvrelay.InvalidArgumentError, "not a safetensors"),
        (
            lambda b: (TINY / "model.safetensors").read_bytes(),
            kvrelay.InvalidArgumentError,
            "format",
        ),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_by_name(session, path, damage, error, message):
    session.append(ids(20))
    session.save(path)
    session.pop()
    path.write_bytes(damage(path.read_bytes()))
    for read in (load, session.load):
        with pytest.raises(error, match=f"{path.name}: .*{message}"):
            read(path)
    assert session.info().tokens == 19


def test_no_change_to_a_header_raises_a_foreign_exception(path):
    kv = np.ones((2, 2, 1, 2), np.float32)
    integers = {
        "seq_lens": [3],
        "tokens": [4, 5, 6],
        "kv_indptr": [0, 2],
        "kv_indices": [1, 0],
        "positions": [[0, 1], [5, 2]],
        "next_position": [9],
    }
    tensors = {name: np.array(values) for name, values in integers.items()}
    tensors |= {"layers.0.k_cache": kv, "layers.0.v_cache": kv}
    metadata = {"format": "paged", "version": "1", "chats": json.dumps([""]), "page_size": "2"}
    intact = safetensors.numpy.save(tensors, metadata)
    path.write_bytes(intact)
    assert load(path).positions == [[0, 5, 6]]
    refused = 0
    for i in range(len(intact)):
        for byte in b"09\xff":
            path.unlink()  # overwriting makes some file systems flush
            path.write_bytes(intact[:i] + bytes([byte]) + intact[i + 1 :])
            try:
                load(path)
            except kvrelay.KvrelayError:
                refused += 1
    assert refused > len(intact)


@pytest.mark.parametrize(
    ("key", "error"),
    [("checksums", kvrelay.DataLossError), ("chats", kvrelay.InvalidArgumentError)],
)
def test_metadata_that_nests_too_deeply_is_refused_by_name(path, key, error):
    save_forks(path, [1], **{key: "[" * 200_000})
    with pytest.raises(error, match=f"{path.name}: {key} is not a JSON"):
        load(path)


def test_a_small_file_cannot_claim_more_tokens_than_a_worker_reads(path):
    save_forks(path, [2**12] * 2**11 + [1])
    assert path.stat().st_size < 100_000
    tracemalloc.start()
    try:
        with pytest.raises(kvrelay.InvalidArgumentError, match="8388609 tokens.* 8388608"):
            load(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10e6


def test_a_stream_that_is_damaged_or_short_writes_no_file(session, path):
    session.append(ids(20))
    session.save(path)
    response = message_class("ExportSessionsResponse")
    with open_file(path) as file:
        messages = [response(manifest=wire.manifest_fields(file.manifest))]
        messages += [response(chunk=chunk) for chunk in wire.read_chunks(file)]
    path.unlink()
    with pytest.raises(kvrelay.DataLossError, match="20 slots of layer 2"):
        transfer.receive_file(iter(messages[:-1]), path)
    messages[2].chunk.first_position = 1
    with pytest.raises(kvrelay.DataLossError, match="layer 1 .* checksum"):
        transfer.receive_file(iter(messages), path)
    assert not list(path.parent.iterdir())


def test_another_model_refuses_a_file(session, path):
    session.append(ids(2000))
    session.save(path)
    with (
        client_of("decode", "--weights", "int8", "--weight-cache", "off") as other,
        pytest.raises(kvrelay.FailedPreconditionError, match="quantization"),
    ):
        other.import_sessions(path)


def test_a_large_file_streams_in_little_memory(client, session, path):
    session.append(ids(1500))
    forks = [session.fork(length=1500 - i) for i in range(24)]
    tracemalloc.start()
    try:
        client.export_sessions(forks, path, dense=True, dtype="f32")
        last = client.import_sessions(path)[-1]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4
    expected = forks[-1].generate([9], **GREEDY, logprobs=0).choices
    assert last.generate([9], **GREEDY, logprobs=0).choices == expected


@pytest.mark.parametrize("change", [None, "keys", "tokens"])
def test_a_changed_cache_no_longer_claims_to_follow_from_its_tokens(session, path, change):
    session.append(ids(8))
    session.save(path)
    state = load(path)
    if change == "keys":
        state[1]["k_cache"][0, 0] += 1
    if change == "tokens":
        state.tokens[0][0] += 1
    for saved in (state, kvrelay.to_dense(state)):
        kvrelay.save_state_dict(saved, path)
        assert load(path).derived_from_tokens == (change is None)


def test_lengths_that_changed_must_be_said_again(session, path):
    session.append(ids(8))
    session.save(path, dense=True)
    state = load(path)
    for i, pair in state.items():
        state[i] = tuple(np.concatenate([x, x], axis=2) for x in pair)
    with pytest.raises(kvrelay.InvalidArgumentError, match="assign seq_lens"):
        kvrelay.save_state_dict(state, path)
    state.seq_lens, state.tokens, state.positions = [5], [], []
    with pytest.raises(kvrelay.InvalidArgumentError, match="assign next_position"):
        kvrelay.save_state_dict(state, path)
    state.next_position = []
    kvrelay.save_state_dict(state, path)
    assert load(path).next_position == [5]


def test_replacing_a_file_keeps_its_links_and_permissions(session, path):
    session.append(ids(8))
    path.write_text("old")
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    session.save(link)
    assert load(path).seq_lens == [8]
    assert path.stat().st_mode & 0o777 == 0o600
