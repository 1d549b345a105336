"""A LongRoPE model gives transformers' numbers on both sides of its original context of 131.

tests/data/state/longrope has what release 0.1.0 wrote for it, with f32 KV, in `long` by default
and in `short` with `--max-context 131`. Its sessions hold the first 40 of TOKENS: `plain`,
`imported` from the export of that, and `edited` by EDIT.
"""

import contextlib
import json
import shutil

import pytest

import kvrelay
from harness.addresses import new_address
from harness.paths import DATA
from harness.workers import client_of, remote, started

ORIGINAL = 131
EXPECTED = json.loads((DATA / "models/rope_longrope/expected_generation.json").read_text())
# 120 random tokens, and what transformers' generate() made of them.
TOKENS = EXPECTED["tokens"]
OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
EDIT = {"start": 10, "stop": 20, "positions": "compact"}


def copy_model(folder, only_factors=None):
    """With `only_factors`, a model that has that set on both sides."""
    for part in ("models/rope_longrope", "tokenizers/sentencepiece"):
        shutil.copytree(DATA / part, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if only_factors:
        scaling = config["rope_scaling"]
        scaling["short_factor"] = scaling["long_factor"] = scaling[f"{only_factors}_factor"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def serving(model, *flags):
    return client_of("decode", "--kv-dtype", "f32", *flags, model=model)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["alone", "remote"])
def client(model, request):
    with contextlib.ExitStack() as stack:
        flags = []
        if request.param == "remote":
            prefill = stack.enter_context(started("prefill", "--kv-dtype", "f32", model=model))
            flags = remote(prefill)
        client = stack.enter_context(serving(model, *flags))
        yield client
        stats = client.cache_stats()
        assert (stats.fallbacks, stats.remote_tokens > 0) == (0, request.param == "remote")


@pytest.fixture(scope="module")
def one_set(tmp_path_factory):
    """Workers whose models have only the short factors, and only the long ones."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(serving(copy_model(tmp_path_factory.mktemp(name), name)))
            for name in ("short", "long")
        }


def expect_rows(logprobs, rows):
    for ours, row in zip(logprobs, rows, strict=True):
        assert ours.top == pytest.approx({int(token): row[token] for token in row}, abs=2e-3)


def expect_transformers(reply, length, count=1):
    """The reply is transformers' to the first `length` of TOKENS."""
    for choice in reply.choices:
        expect_rows(choice.logprobs, [EXPECTED["next"][str(length + i)] for i in range(count)])


def expect_alike(reply, other):
    expect_rows(reply.choices[0].logprobs, [each.top for each in other.choices[0].logprobs])


def session_of(client, length):
    session = client.create_session()
    session.append(TOKENS[:length])
    return session


def edited(client, length):
    session = session_of(client, length)
    session.remove(**EDIT)
    return session


def test_prompts_on_both_sides_share_no_cached_kv(client):
    for length in [40, 140, ORIGINAL, ORIGINAL + 1, 40]:
        expect_transformers(client.generate(TOKENS[:length], max_tokens=1, **OPTIONS), length)
    for length in (ORIGINAL, ORIGINAL + 1):
        assert client.generate(TOKENS[:length], max_tokens=1).usage.cached_tokens == 128


def test_choices_that_cross_the_original_context_follow_transformers(client):
    reply = client.generate(TOKENS[:120], max_tokens=24, n=3, **OPTIONS)
    assert reply.token_ids == TOKENS[120:]
    expect_transformers(reply, 120, 24)


def test_a_prompt_of_embeddings_crosses_as_its_tokens_do(client):
    parts = [TOKENS[:50], client.embed(TOKENS[50:60]), TOKENS[60:120]]
    expect_transformers(client.generate(parts, max_tokens=24, **OPTIONS), 120, 24)


@pytest.mark.parametrize("flags", [["--kv-layout", "contiguous"], ["--draft-tokens", "0"], None])
def test_short_and_long_sequences_share_a_batch_with_any_layout_and_drafts(model, flags, pool):
    with serving(model, *(flags or ["--draft-model", model])) as client:
        lengths = [120, 135, 125, 132] * 3
        replies = pool.map(
            lambda n: client.generate(TOKENS[:n], max_tokens=144 - n, **OPTIONS), lengths
        )
        for length, reply in zip(lengths, replies, strict=True):
            expect_transformers(reply, length, 144 - length)


def test_a_session_crosses_in_both_directions_and_leaves_its_forks_alone(client):
    session = session_of(client, 120)
    before = session.fork()
    expect_transformers(session.generate(max_tokens=12, **OPTIONS), 120, 12)
    expect_transformers(session.generate(max_tokens=8, **OPTIONS), 132, 8)
    expect_transformers(session.fork(length=40).generate(max_tokens=1, **OPTIONS), 40)
    expect_transformers(before.generate(TOKENS[120:135], max_tokens=1, **OPTIONS), 135)
    session.truncate(125)
    expect_transformers(session.generate(max_tokens=10, **OPTIONS), 125, 10)


def test_one_export_holds_sequences_of_both_sides(client, one_set, path):
    long = session_of(client, 140)
    members = [long, long.fork(length=125), session_of(client, 40), edited(client, 135)]
    client.export_sessions(members, path)
    *plain, shortened = client.import_sessions(path)
    for session, length in zip(plain, [140, 125, 40], strict=True):
        reply = session.generate(max_tokens=1, **OPTIONS)
        expect_transformers(reply, length)
        assert reply.usage.cached_tokens == length - 1
    expect_alike(
        shortened.generate(max_tokens=12, **OPTIONS),
        edited(one_set["long"], 135).generate(max_tokens=12, **OPTIONS),
    )


def test_an_edit_turns_keys_by_the_factors_that_they_have(client, one_set):
    for length, factors in [(100, "short"), (135, "long")]:
        expect_alike(
            edited(client, length).generate(max_tokens=12, **OPTIONS),
            edited(one_set[factors], length).generate(max_tokens=12, **OPTIONS),
        )


def test_an_edited_session_that_crosses_is_computed_again_at_its_positions(client):
    session = session_of(client, 125)
    session.remove(10, 20)
    reply = session.generate(TOKENS[125:140], max_tokens=1, **OPTIONS)
    expect_rows(reply.choices[0].logprobs, [EXPECTED["next_without_10_to_20"]])


def test_a_window_takes_the_factors_of_its_own_length(client, one_set):
    for recent, length, factors in [(3, 140, "short"), (8, 140, "long")]:
        options = {"max_tokens": 60, "window": kvrelay.Window(1, recent), **OPTIONS}
        expect_alike(
            client.generate(TOKENS[:length], **options),
            one_set[factors].generate(TOKENS[:length], **options),
        )
    reply = client.generate(TOKENS[:120], max_tokens=24, window=kvrelay.Window(1, 8), **OPTIONS)
    expect_transformers(reply, 120, 24)


def test_a_session_that_cannot_be_computed_again_stops_at_the_original_context(client):
    session = client.create_session()
    session.append([client.embed(TOKENS[:10]), TOKENS[10:120]])
    reply = session.generate(max_tokens=24, **OPTIONS)
    expect_transformers(reply, 120, 11)
    assert reply.choices[0].finish_reason == "length"
    with pytest.raises(kvrelay.InvalidArgumentError, match="original context of 131"):
        session.append(TOKENS[131:133])


def test_sessions_keep_their_factors_through_a_restart_and_a_takeover(model, one_set, tmp_path):
    # A worker gives sessions away only if it has --peers, even if nobody listens there.
    flags = ["--kv-dtype", "f32", "--state-dir", tmp_path, "--peers", new_address()]
    with client_of("decode", *flags[:4], model=model) as client:
        cases = [(edited(client, n).id, n, name) for n, name in [(100, "short"), (135, "long")]]
    with started("decode", *flags, model=model) as owner, owner.client() as client:
        popped = session_of(client, 140)
        popped.truncate(125)
        with serving(model, "--peers", owner.grpc) as taker:
            expect_transformers(taker.session(popped.id).generate(max_tokens=1, **OPTIONS), 125)
            for session_id, length, factors in cases:
                expect_alike(
                    taker.session(session_id).generate(max_tokens=4, **OPTIONS),
                    edited(one_set[factors], length).generate(max_tokens=4, **OPTIONS),
                )


@pytest.mark.parametrize("factors", ["short", "long"])
def test_files_and_state_folders_with_one_set_of_factors_open_whole(
    model, one_set, factors, tmp_path
):
    sample = DATA / "state/longrope" / factors
    shutil.copytree(sample / "state", tmp_path / "state")
    with serving(model, "--state-dir", tmp_path / "state") as client:
        sessions = {name: client.find_session(name) for name in ("plain", "imported", "edited")}
        (plain_file,) = client.import_sessions(sample / "plain.safetensors")
        (edited_file,) = client.import_sessions(sample / "edited.safetensors")
        for session in (sessions["plain"], sessions["imported"], plain_file):
            assert session.contents().token_ids == TOKENS[:40]
            expect_transformers(session.fork().generate(max_tokens=1, **OPTIONS), 40)
            expect_transformers(session.generate(TOKENS[40:140], max_tokens=1, **OPTIONS), 140)
        for session in (sessions["edited"], edited_file):
            expect_alike(
                session.generate(max_tokens=4, **OPTIONS),
                edited(one_set[factors], 40).generate(max_tokens=4, **OPTIONS),
            )
