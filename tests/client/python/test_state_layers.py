"""Version 2 of the state dict, whose layers differ. No worker is needed.

tools/make_state_v2_samples.py describes the samples.
"""

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import kvrelay
from harness.paths import DATA
from kvrelay._proto import message_class
from kvrelay.state import transfer, wire
from kvrelay.state.file import open_file

FORMATS = ["paged", "dense"]


def sample(format):
    return DATA / f"state/v2/{format}.safetensors"


def load(path):
    return kvrelay.load_state_dict(path, tensors="numpy")


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def tensors_of(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def stream_of(path):
    response = message_class("ExportSessionsResponse")
    with open_file(path) as file:
        manifest = response(manifest=wire.manifest_fields(file.manifest))
        return [manifest, *(response(chunk=chunk) for chunk in wire.read_chunks(file))]


def cut(state, indices):
    """As outside code does it: only the keys and values of a dense state dict lose tokens."""
    return {
        i: tuple(x[:, :, indices] for x in layer) if isinstance(layer, tuple) else layer
        for i, layer in state.items()
    }


def test_each_kind_of_layer_has_its_documented_form():
    state = load(sample("paged"))
    assert list(state) == [0, 1, 2, 3]
    assert list(state[0]) == ["format", "conv_state", "recurrent_state"]
    assert state[0]["format"] == "recurrent"
    assert state[0]["conv_state"][2].tolist() == [[17, 18, 19, 20], [21, 22, 23, 24]]
    assert state[0]["recurrent_state"][2].tolist() == [[[113, 114, 115]], [[116, 117, 118]]]
    assert [(state[i]["num_heads"], state[i]["head_dim"]) for i in (1, 2)] == [(2, 2), (1, 3)]
    assert state[2]["v_cache"][0, 1].tolist() == [[504, 505, 506]]
    assert state[3] is None
    np.testing.assert_equal(dict(kvrelay.to_dense(state)), dict(load(sample("dense"))))


@pytest.mark.parametrize("format", FORMATS)
def test_the_samples_are_written_back_as_they_were(format, path):
    kvrelay.save_state_dict(load(sample(format)), path)
    assert tensors_of(path) == tensors_of(sample(format))
    ours, theirs = metadata_of(path), metadata_of(sample(format))
    theirs.pop("checksums", None)
    assert theirs.items() <= ours.items()
    assert not {"num_heads", "head_dim"} & ours.keys()


def test_layers_that_are_alike_are_written_as_version_1(path):
    original = DATA / "state/v1/paged.safetensors"
    metadata = {"format": "paged", "version": "2", "num_layers": "3"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(original), path, metadata)
    kvrelay.save_state_dict(load(path), path)
    assert metadata_of(path)["version"] == "1"
    assert tensors_of(path) == tensors_of(original)


def test_an_empty_sequence_has_a_state_of_zeros(path):
    state = load(sample("dense"))
    state[0]["conv_state"][1] = 7
    kvrelay.save_state_dict(state, path)
    assert tensors_of(path) == tensors_of(sample("dense"))
    assert not kvrelay.to_dense(state)[0]["conv_state"][1].any()
    assert state[0]["conv_state"][1].all()


def test_a_changed_recurrent_state_no_longer_claims_to_follow_from_its_tokens(path):
    state = load(sample("paged"))
    assert state.derived_from_tokens
    state[0]["conv_state"][0] += 1
    kvrelay.save_state_dict(state, path)
    assert not load(path).derived_from_tokens


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"num_layers": None}, {}, "as num_layers"),
        ({"num_layers": "999999999"}, {}, "num_layers is 999999999"),
        ({"num_layers": "2"}, {}, "a tensor layers.2."),
        ({"num_layers": "1"}, {}, "none of the layers has keys"),
        ({"head_dim": "2"}, {}, "version 2 has no head_dim"),
        ({"version": "1"}, {}, "no tensor layers.0.k_cache"),
        ({}, {"0.conv_state": None}, "no tensor layers.0.conv_state"),
        ({}, {"2.k_cache": None}, "a tensor layers.2.v_cache"),
        ({}, {"3.ssm_state": np.zeros(3, "f4")}, "a tensor layers.3.ssm_state"),
        ({}, {"1.conv_state": np.zeros((3, 2, 4), "f4")}, "a tensor layers.1.conv_state"),
        ({}, {"0.conv_state": np.zeros((3, 2, 4), "f2")}, "conv_state is .'F16'"),
        ({}, {"0.conv_state": np.zeros((2, 2, 4), "f4")}, "not .'F32', .3, 2, 4"),
        ({}, {"0.conv_state": np.zeros((3, 8), "f4")}, "conv_state has the shape"),
        ({}, {"0.recurrent_state": np.zeros((0, 2, 1024, 1024), "f4")}, "has 8388640 bytes"),
        ({}, {"2.k_cache": np.zeros((3, 1, 2, 3), "f2")}, "not .'F16', .3, 1, 3, 3"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused_by_name(path, metadata, tensors, message):
    """None removes an entry."""
    metadata = metadata_of(sample("dense")) | metadata
    changes = {f"layers.{name}": tensor for name, tensor in tensors.items()}
    tensors = safetensors.numpy.load_file(sample("dense")) | changes
    safetensors.numpy.save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None},
        path,
        {key: value for key, value in metadata.items() if value is not None},
    )
    with pytest.raises(kvrelay.InvalidArgumentError, match=f"{path.name}: .*{message}"):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update({1: None, 2: None}), "none of the layers has keys"),
        (lambda s: s[0].pop("conv_state"), "needs conv_state and recurrent_state"),
        (lambda s: s[1].update(s[0]), "and no k_cache"),
        (lambda s: s[0].update(conv_state=s[0]["conv_state"][0]), "three and four dimensions"),
        (lambda s: s[0].update(conv_state=s[0]["conv_state"][:2]), "layer 0's conv_state"),
        (lambda s: s[0].update(conv_state=s[0]["conv_state"].astype("f2")), "not float32"),
        (lambda s: s[2].update(num_heads=2), "layer 2's num_heads should be 1"),
        (lambda s: s[2].update(seq_lens=[3, 0, 1]), "differ from layer 1's"),
    ],
)
def test_layers_in_memory_that_contradict_each_other_are_not_saved(path, change, message):
    state = load(sample("paged"))
    change(state)
    with pytest.raises(kvrelay.InvalidArgumentError, match=message):
        kvrelay.save_state_dict(state, path)
    assert not path.exists()


@pytest.mark.parametrize("indices", [[0], [1]], ids=["the end", "the start too"])
def test_tokens_cannot_be_cut_out_of_a_hybrid(path, indices):
    original = load(sample("dense"))
    edited = cut(original, indices)
    with pytest.raises(kvrelay.InvalidArgumentError, match="hybrid.* none can be taken out"):
        kvrelay.carry_positions(original, edited)
    with pytest.raises(kvrelay.InvalidArgumentError, match="loaded with 3.* none can be taken out"):
        kvrelay.save_state_dict(edited, path)


def test_a_hybrid_may_lose_whole_sequences(path):
    original = load(sample("dense"))
    last = {
        0: {kind: original[0][kind][2:] for kind in ("conv_state", "recurrent_state")},
        **{i: tuple(x[2:] for x in original[i]) for i in (1, 2)},
        3: None,
    }
    kvrelay.save_state_dict(kvrelay.carry_positions(original, last), path)
    assert load(path).tokens == [[5, 6]]


def test_tokens_can_be_cut_out_of_layers_that_only_differ_in_heads(path):
    state = load(sample("dense"))
    state[0] = None
    kvrelay.save_state_dict(state, path)
    original = load(path)
    with pytest.raises(kvrelay.InvalidArgumentError, match="carry_positions"):
        kvrelay.save_state_dict(cut(original, [1, 2]), path)
    kvrelay.save_state_dict(kvrelay.carry_positions(original, cut(original, [1, 2])), path)
    assert load(path).positions == [[1, 2], [], [1]]


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_has_one_chunk_for_each_recurrent_state(format, path):
    first, *rest = messages = stream_of(sample(format))
    assert (first.manifest.version, first.manifest.num_heads, first.manifest.head_dim) == (2, 0, 0)
    assert [layer.head_dim for layer in first.manifest.layers] == [0, 2, 3, 0]
    states = [message.chunk for message in rest if message.chunk.layer == 0]
    assert [(c.first_position, c.num_tokens, c.num_heads) for c in states] == [(0, 1, 2), (2, 1, 2)]
    assert np.frombuffer(states[1].payload, "<f4").tolist() == [*range(17, 25), *range(113, 119)]
    assert {message.chunk.layer for message in rest} == {0, 1, 2}

    transfer.receive_file(iter(messages), path)
    assert tensors_of(path) == tensors_of(sample(format))
    messages.pop(1)
    with pytest.raises(kvrelay.DataLossError, match="1 recurrent states of layer 0"):
        transfer.receive_file(iter(messages), path)


def test_the_states_of_neighbouring_sequences_do_not_share_a_chunk(path):
    kv = np.ones((2, 1, 1, 1), "f4")
    kvrelay.save_state_dict({0: (kv, kv), 1: {"conv_state": kv[:, 0], "recurrent_state": kv}}, path)
    chunks = [message.chunk for message in stream_of(path)[1:]]
    assert [(c.layer, c.num_tokens) for c in chunks] == [(0, 2), (1, 1), (1, 1)]


@pytest.mark.parametrize(
    ("field", "value"),
    [("first_position", 1), ("first_position", 3), ("num_heads", 1), ("layer", 3), ("layer", 4)],
)
def test_a_recurrent_chunk_that_is_out_of_place_is_refused(path, field, value):
    messages = stream_of(sample("paged"))
    chunk = messages[2].chunk
    setattr(chunk, field, value)
    chunk.checksum = wire._checksum([getattr(chunk, f) for f in wire._ADDRESS], chunk.payload)
    with pytest.raises(kvrelay.InvalidArgumentError, match="does not fit the manifest"):
        transfer.receive_file(iter(messages), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "version", 1), "must have version 2"),
        (lambda m: setattr(m, "num_heads", 2), "must be 0"),
        (lambda m: setattr(m, "num_layers", 2**31 - 1), "num_layers is 2147483647"),
        (lambda m: m.layers.pop(), "layers has 3 entries"),
        (lambda m: setattr(m.layers[0], "num_heads", 1), "layer 0 has both"),
        (lambda m: setattr(m.layers[3], "head_dim", 8), "layer 3's num_heads is 0"),
        (lambda m: setattr(m.layers[0].recurrent, "key_dim", -1), "layer 0's key_dim is -1"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_refused_by_name(change, message):
    manifest = stream_of(sample("paged"))[0].manifest
    change(manifest)
    with pytest.raises(kvrelay.InvalidArgumentError, match=message):
        wire.parse_manifest(manifest)
