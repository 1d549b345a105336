"""Caches that cross between kvrelay and transformers, and edits against a dense reference.

The reference is transformers in float32, with its own cache edited here by plain indexing.
"""

import functools
import random
import re
import shutil
import sys

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import kvrelay
from harness.hub_models import GPT2, SMOLLM2, pull
from harness.paths import DATA, ROOT, TINY
from harness.processes import output_of
from harness.workers import Fleet

NUM_NEW_TOKENS = 16
GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPT = "The ferry to the island leaves at noon, and the lighthouse keeper, who had waited, said"
ROPE_MODELS = ["tiny", "rope_yarn", "rope_llama3"]
# Recurrent layers; heads that differ between layers; and those with layers that keep no KV.
MIXED_MODELS = ["qwen3_5", "gemma4", "gemma4_text"]
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """From a model's name to a client of its workers, transformers' model, and the address."""

    def find(name):
        if name in (SMOLLM2, GPT2):
            return pull(name)
        if name == "tiny":
            return TINY
        folder = tmp_path_factory.mktemp(name)
        for part in (f"models/{name}", "tokenizers/sentencepiece"):
            shutil.copytree(DATA / part, folder, dirs_exist_ok=True)
        return folder

    @functools.cache
    def start(name):
        folder = find(name)
        flags = ["--kv-dtype", "f32", "--kv-memory", "64MiB"]
        pair = fleet.worker("up", *flags, model=folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        return fleet.client(pair), model, pair.grpc

    with Fleet() as fleet:
        yield start


def random_ids(count, seed=1):
    return random.Random(seed).choices(range(3, 60), k=count)


class Dense:
    """One sequence in transformers."""

    def __init__(self, model, ids=()):
        self.model = model
        self.cache = kvrelay.new_transformers_cache(model.config)
        self.positions = []
        self.next_position = 0
        if ids:
            self.feed(ids)

    def feed(self, ids=None, embeddings=None):
        """Returns the log-probabilities of the next token."""
        if embeddings is None:
            embeddings = self.model.get_input_embeddings()(torch.tensor(ids))
        positions = list(range(self.next_position, self.next_position + len(embeddings)))
        output = self.model(
            inputs_embeds=embeddings[None],
            position_ids=torch.tensor([positions]),
            # Without a mask, transformers may take positions for those of packed sequences.
            attention_mask=torch.ones(1, len(self.positions) + len(positions)),
            cache=self.cache,
        )
        self.positions += positions
        self.next_position += len(positions)
        return output.logits[0, -1].log_softmax(-1)

    def greedy(self, ids):
        tokens = []
        while len(tokens) < NUM_NEW_TOKENS:
            tokens.append(int(self.feed(tokens[-1:] or ids).argmax()))
        return tokens

    def keep(self, indices, next_position=None):
        indices = list(indices)
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, indices], layer.values[:, :, indices]
        self.positions = [self.positions[i] for i in indices]
        if next_position is not None:
            self.next_position = next_position

    def renumber(self, first):
        """Makes the positions consecutive, turning each pair of a key as a complex number."""
        positions = list(range(first, first + len(self.positions)))
        steps = (torch.tensor(positions) - torch.tensor(self.positions)).double()
        angles = steps[:, None] * self.model.model.rotary_emb.inv_freq.double()
        for layer in self.cache.layers:
            turned = torch.complex(*layer.keys.double().chunk(2, -1)) * torch.exp(1j * angles)
            layer.keys = torch.cat([turned.real, turned.imag], -1).float()
        self.positions, self.next_position = positions, positions[-1] + 1


def assert_logprobs(row, expected):
    assert len(row.top) == 10
    ours = torch.tensor(list(row.top.values()))
    torch.testing.assert_close(ours, expected[list(row.top)], **TOLERANCE)
    torch.testing.assert_close(ours, expected.topk(10).values, **TOLERANCE)


def assert_agree(session, dense, path):
    """In positions, in KV, and in what follows one more token."""
    session.save(path, dense=True)
    with safetensors.safe_open(path, "pt") as file:
        for i, layer in enumerate(dense.cache.layers):
            for kind, expected in (("k", layer.keys), ("v", layer.values)):
                ours = file.get_tensor(f"layers.{i}.{kind}_cache")
                torch.testing.assert_close(ours, expected, **TOLERANCE)
    assert session.contents().positions == dense.positions
    assert session.info().next_position == dense.next_position
    (choice,) = session.generate([7], max_tokens=1, logprobs=10, **GREEDY).choices
    assert_logprobs(choice.logprobs[0], dense.feed([7]))


@pytest.mark.parametrize("form", [{"page_size": 5}, {"dense": True}], ids=str)
@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_a_cache_from_kvrelay_continues_in_transformers(serve, path, name, form):
    client, model, _ = serve(name)
    ids = client.tokenize(PROMPT)
    session = client.create_session()
    session.append(ids[:-1])
    session.save(path, **form)
    output = model.generate(
        torch.tensor([ids]),
        cache=kvrelay.to_transformers(kvrelay.load_state_dict(path)),
        do_sample=False,
        max_new_tokens=NUM_NEW_TOKENS,
        eos_token_id=None,
    )
    ours = session.generate(ids[-1:], max_tokens=NUM_NEW_TOKENS, **GREEDY)
    assert output[0, len(ids) :].tolist() == ours.token_ids


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_a_cache_from_transformers_continues_in_kvrelay(serve, path, name, monkeypatch):
    client, model, _ = serve(name)
    ids = client.tokenize(PROMPT)
    dense = Dense(model, ids[:-1])
    # Without its ids, kvrelay cannot have computed this KV itself.
    kvrelay.save_state_dict(kvrelay.from_transformers(dense.cache), path)
    (anonymous,) = client.import_sessions(path, trust_geometry=True)

    monkeypatch.chdir(path.parent)
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "docs/kv-state.md").read_text(), re.DOTALL)
    names = {"torch": torch, "safetensors": safetensors, "cache": dense.cache, "ids": ids[:-1]}
    exec(snippet[1], names)
    (plain,) = client.import_sessions("cache.safetensors", trust_geometry=True)
    assert plain.contents().token_ids == ids[:-1]

    expected = dense.greedy(ids[-1:])
    for session in (anonymous, plain):
        reply = session.generate(ids[-1:], max_tokens=NUM_NEW_TOKENS, **GREEDY)
        assert reply.token_ids == expected
        assert reply.usage.cached_tokens == len(ids) - 1


def test_the_example_of_a_tool_call_gets_its_product(serve):
    example = ROOT / "client/python/examples/tool_call.py"
    output = output_of(sys.executable, example, serve(SMOLLM2)[2])
    assert f"[317*249={317 * 249}]" in output


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-3), ("bf16", 0.2), ("int8", 0.2)])
def test_a_ragged_batch_with_gaps_continues_in_transformers(serve, path, dtype, tolerance):
    client, model, _ = serve("tiny")
    whole = client.create_session()
    whole.append(random_ids(50))
    sessions = [whole, whole.fork(length=21), whole.fork()]
    sessions[2].remove(5, 40)
    client.export_sessions(sessions, path, dtype=dtype)
    state, written = kvrelay.load_state_dict(path), path.read_bytes()
    assert isinstance(state[0]["k_cache"], torch.Tensor)
    kvrelay.save_state_dict(state, path)
    assert path.read_bytes() == written

    cache = kvrelay.to_transformers(state, dtype=model.dtype)
    logits = model(**kvrelay.next_inputs(state, [[7, 8]] * 3), cache=cache).logits
    for session, expected in zip(sessions, logits[:, -1].log_softmax(-1), strict=True):
        reply = session.generate([7, 8], max_tokens=1, logprobs=10, **GREEDY)
        top = reply.choices[0].logprobs[0].top
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=tolerance)


def test_fp8_is_what_pytorch_rounds_to_and_is_written_back_as_it_was(serve, path):
    session = serve("tiny")[0].create_session()
    session.append(random_ids(32))
    session.save(path, dtype="f32")
    exact = kvrelay.load_state_dict(path)[0]["k_cache"]
    session.save(path, dtype="fp8")
    state, written = kvrelay.load_state_dict(path), path.read_bytes()
    codes, scales = state[0]["k_cache"], state[0]["k_scale"]
    assert codes.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(scales, exact.abs().amax(-1) / 448)
    assert torch.equal(codes.float(), (exact / scales[..., None]).to(codes.dtype).float())
    kvrelay.save_state_dict(state, path)
    assert path.read_bytes() == written


def test_a_padded_batch_with_gaps_continues_in_kvrelay(serve, path):
    client, model, _ = serve("tiny")
    ids = torch.tensor([random_ids(6), [0, 0, *random_ids(4, seed=2)]])
    inputs = {
        "attention_mask": (ids > 0).long(),
        "position_ids": torch.tensor([[0, 1, 2, 30, 31, 32], [0, 0, 0, 1, 2, 3]]),
    }
    cache = DynamicCache()
    output = model(ids, **inputs, cache=cache)
    kvrelay.save_state_dict(kvrelay.from_transformers(cache, ids, **inputs), path)
    sessions = client.import_sessions(path, trust_geometry=True)
    for session, expected in zip(sessions, output.logits[:, -1].log_softmax(-1), strict=True):
        (choice,) = session.generate(max_tokens=1, logprobs=10, **GREEDY).choices
        assert_logprobs(choice.logprobs[0], expected)


def test_a_cache_with_a_gap_comes_back_from_transformers_only_with_its_positions(serve, path):
    client, _, _ = serve("tiny")
    session = client.create_session()
    session.append(random_ids(30))
    session.remove(4, 20)
    session.save(path, dtype="bf16")
    original = kvrelay.load_state_dict(path)
    bare = kvrelay.from_transformers(kvrelay.to_transformers(original, dtype=torch.float32))
    with pytest.raises(kvrelay.InvalidArgumentError, match="position_ids"):
        kvrelay.save_state_dict(bare, path)
    with pytest.raises(kvrelay.InvalidArgumentError, match="carry_positions"):
        kvrelay.next_inputs(bare, [[5]])
    carried = kvrelay.carry_positions(original, bare)
    assert carried.positions == [[*range(4), *range(20, 30)]]
    assert kvrelay.next_inputs(carried, [[5]])["position_ids"].tolist() == [[30]]


def test_a_cache_that_a_sliding_window_has_cut_is_refused():
    model = AutoModelForCausalLM.from_pretrained(DATA / "models/mistral")
    cache = DynamicCache(config=model.config)
    model(torch.tensor([random_ids(model.config.sliding_window + 5)]), cache=cache)
    with pytest.raises(kvrelay.InvalidArgumentError, match="sliding window"):
        kvrelay.from_transformers(cache)


def load_model(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(DATA / "models" / name, dtype=dtype).eval()


def next_logprobs(model, ids):
    """Computed in one pass, without a cache."""
    return model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)


def state_of(model, rows):
    """The state dict of a batch that transformers has computed, padded on the left."""
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows])
    mask = (ids > 0).long()
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    cache = kvrelay.new_transformers_cache(model.config)
    model(ids, **inputs, cache=cache)
    return kvrelay.from_transformers(cache, ids, **inputs)


# One is longer than Gemma's sliding window, and one is shorter than Qwen's convolution.
RAGGED_ROWS = [random_ids(45), random_ids(2, seed=2), random_ids(17, seed=3)]


# transformers has one path for a single new token, and another for several.
@pytest.mark.parametrize("new_ids", [[7], [7, 8, 9]], ids=len)
@pytest.mark.parametrize("name", MIXED_MODELS)
def test_mixed_layers_go_through_a_file_and_back_to_transformers(path, name, new_ids):
    model = load_model(name)
    kvrelay.save_state_dict(state_of(model, RAGGED_ROWS), path)
    state = kvrelay.load_state_dict(path)
    assert len(state) == model.config.get_text_config().num_hidden_layers
    cache = kvrelay.to_transformers(state)
    assert cache.get_seq_length() == 45
    logits = model(**kvrelay.next_inputs(state, [new_ids] * 3), cache=cache).logits
    for row, ours in zip(RAGGED_ROWS, logits[:, -1].log_softmax(-1), strict=True):
        torch.testing.assert_close(ours, next_logprobs(model, row + new_ids), **TOLERANCE)


@pytest.mark.parametrize("name", MIXED_MODELS)
def test_generate_continues_a_cache_of_mixed_layers(name):
    model, ids = load_model(name), random_ids(30)
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None}
    cache = kvrelay.to_transformers(state_of(model, [ids[:-1]]))
    continued = model.generate(torch.tensor([ids]), cache=cache, **options)
    assert torch.equal(continued, model.generate(torch.tensor([ids]), **options))


@pytest.mark.parametrize("form", [{"page_size": 5}, {"dense": True}], ids=str)
@pytest.mark.parametrize("name", MIXED_MODELS)
def test_sessions_with_mixed_layers_continue_in_transformers(serve, path, name, form):
    client, model, _ = serve(name)
    sessions = [client.create_session() for _ in RAGGED_ROWS]
    for session, row in zip(sessions, RAGGED_ROWS, strict=True):
        session.append(row)
    client.export_sessions(sessions, path, **form)
    state = kvrelay.load_state_dict(path)
    cache = kvrelay.to_transformers(state)
    logits = model(**kvrelay.next_inputs(state, [[7, 8]] * 3), cache=cache).logits
    for session, row, theirs in zip(sessions, RAGGED_ROWS, logits[:, -1], strict=True):
        expected = next_logprobs(model, [*row, 7, 8])
        torch.testing.assert_close(theirs.log_softmax(-1), expected, **TOLERANCE)
        (choice,) = session.generate([7, 8], max_tokens=1, logprobs=10, **GREEDY).choices
        assert_logprobs(choice.logprobs[0], expected)


@pytest.mark.parametrize("name", MIXED_MODELS)
def test_a_cache_with_mixed_layers_continues_in_kvrelay(serve, path, name):
    client, model, _ = serve(name)
    state = state_of(model, RAGGED_ROWS)
    state.tokens = []  # Without its ids, kvrelay cannot have computed this state itself.
    kvrelay.save_state_dict(state, path)
    sessions = client.import_sessions(path, trust_geometry=True)
    for session, row in zip(sessions, RAGGED_ROWS, strict=True):
        reply = session.generate([7], max_tokens=4, logprobs=10, **GREEDY)
        assert reply.usage.cached_tokens == len(row)
        assert len(reply.choices[0].logprobs) == 4
        for i, logprobs in enumerate(reply.choices[0].logprobs):
            assert_logprobs(logprobs, next_logprobs(model, [*row, 7, *reply.token_ids[:i]]))


def test_a_hybrid_in_bfloat16_has_a_float32_state_that_loses_nothing(path):
    model, ids = load_model("qwen3_5", torch.bfloat16), torch.tensor([random_ids(9)])
    own = model(ids, use_cache=True).cache
    kvrelay.save_state_dict(kvrelay.from_transformers(own), path)
    cache = kvrelay.to_transformers(kvrelay.load_state_dict(path), dtype=model.dtype)
    assert torch.equal(model(ids, cache=cache).logits, model(ids, cache=own).logits)


def test_a_hybrid_that_is_padded_on_the_right_is_refused():
    ids, mask = torch.tensor([[5, 6, 0]]), torch.tensor([[1, 1, 0]])
    cache = load_model("qwen3_5")(ids, attention_mask=mask, use_cache=True).cache
    with pytest.raises(kvrelay.InvalidArgumentError, match="on the left only"):
        kvrelay.from_transformers(cache, attention_mask=mask)


def test_a_hybrid_that_was_cut_does_not_reach_transformers(path):
    kvrelay.save_state_dict(state_of(load_model("qwen3_5"), [random_ids(9)]), path)
    state = dict(kvrelay.load_state_dict(path))
    for i in (2, 4):
        state[i] = tuple(x[:, :, :5] for x in state[i])
    for convert in (kvrelay.to_transformers, lambda state: kvrelay.next_inputs(state, [[7]])):
        with pytest.raises(kvrelay.InvalidArgumentError, match="none can be taken out"):
            convert(state)


def test_importing_kvrelay_does_not_import_pytorch():
    code = "import kvrelay, sys; sys.exit('torch' in sys.modules)"
    output_of(sys.executable, "-c", code)


@pytest.mark.parametrize("name", [*ROPE_MODELS, "gpt2"])
def test_a_fork_a_pop_and_a_truncation_keep_a_prefix(serve, path, name):
    client, model, _ = serve(name)
    parent = client.create_session()
    parent.append(random_ids(70))
    popped, truncated = parent.fork(), parent.fork()
    popped.pop(9)
    truncated.truncate(32)
    for session, length in [
        (parent.fork(length=21), 21),
        (popped, 61),
        (truncated, 32),
        (parent, 70),
    ]:
        dense = Dense(model, random_ids(70))
        dense.keep(range(length), next_position=length)
        assert_agree(session, dense, path)


# An edit of 70 tokens, the indices that it keeps, and the first position if it compacts them.
EDITS = {
    "remove": (("remove", 5, 39), {}, [*range(5), *range(39, 70)], 0),
    "remove pages": (("remove", 16, 48), {}, [*range(16), *range(48, 70)], 0),
    "remove the start": (("remove", 0, 3), {}, range(3, 70), 0),
    "gather": (("gather", [9, 10, 33, 50]), {"offset": 4}, [0, 1, 2, 3, 9, 10, 33, 50], 0),
    "window": (("window", 1, 2), {}, [*range(16), *range(48, 70)], 32),
    "odd window": (("window", 2, 3, 3), {}, [*range(6), *range(63, 70)], 57),
}


@pytest.mark.parametrize("positions", ["keep", "compact"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", [*ROPE_MODELS, "gpt2"])
def test_an_edit_is_that_of_a_dense_cache(serve, path, name, edit, positions):
    client, model, _ = serve(name)
    (method, *arguments), options, kept, first = EDITS[edit]
    parent = client.create_session()
    parent.append(random_ids(70))
    fork = parent.fork()
    apply = functools.partial(getattr(fork, method), *arguments, **options, positions=positions)
    dense = Dense(model, random_ids(70))
    if (name, positions) == ("gpt2", "compact"):
        with pytest.raises(kvrelay.FailedPreconditionError, match="learned"):
            apply()
    else:
        apply()
        dense.keep(kept)
        if positions == "compact":
            dense.renumber(first)
    assert_agree(fork, dense, path)
    assert_agree(parent, Dense(model, random_ids(70)), path)


@pytest.mark.parametrize("name", ROPE_MODELS)
def test_compacted_keys_of_layer_0_are_those_of_the_kept_tokens_alone(serve, path, name):
    """They depend on token and position only, so this check needs no rotation of its own."""
    client, model, _ = serve(name)
    ids, session = random_ids(70), client.create_session()
    session.append(ids)
    session.remove(5, 39, positions="compact")
    session.save(path, dense=True)
    expected = Dense(model, ids[:5] + ids[39:]).cache.layers[0].keys
    torch.testing.assert_close(kvrelay.load_state_dict(path)[0][0], expected, **TOLERANCE)


@pytest.mark.parametrize("frame", [16, 5])
@pytest.mark.parametrize("name", ROPE_MODELS)
def test_the_window_policy_is_a_dense_window_over_many_shifts(serve, path, name, frame):
    client, model, _ = serve(name)
    window = kvrelay.Window(sink=1, recent=2, frame_tokens=frame)
    prompt, session = random_ids(35 * frame + 2), client.create_session()
    options = {"max_tokens": 4 * frame, "logprobs": 10, "seed": 1, "ignore_eos": True}
    (choice,) = session.generate(prompt, window=window, **options).choices
    assert len(choice.token_ids) == 4 * frame

    dense = Dense(model)

    def feed(ids):
        if len(dense.positions) == 3 * frame:
            dense.keep([*range(frame), *range(2 * frame, 3 * frame)])
            dense.renumber(dense.next_position - 2 * frame)
        return dense.feed(ids)

    for start in range(0, len(prompt), frame):
        expected = feed(prompt[start : start + frame])
    for row in choice.logprobs:
        assert_logprobs(row, expected)
        expected = feed([row.token_id])
    assert_agree(session, dense, path)


@pytest.mark.parametrize("name", [*ROPE_MODELS, "gpt2"])
def test_embeddings_are_the_inputs_embeds_of_transformers(serve, path, name):
    client, model, _ = serve(name)
    ids = random_ids(40)
    table = model.get_input_embeddings()(torch.tensor(ids))
    assert torch.equal(torch.from_numpy(client.embed(ids)), table)

    blend = (table + table.roll(1, 0)) / 2  # of no token
    session, dense = client.create_session(), Dense(model, ids[:5])
    session.append([ids[:5], blend, ids[5:9]])
    dense.feed(embeddings=blend)
    dense.feed(ids[5:9])
    assert_agree(session, dense, path)
    (choice,) = client.generate(blend, max_tokens=1, logprobs=10).choices
    assert_logprobs(choice.logprobs[0], Dense(model).feed(embeddings=blend))
