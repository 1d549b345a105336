"""A model's generation_config.json gives the defaults, on every way in."""

import contextlib
import json
import shutil

import pytest

from harness.calls import command_json, http, ids, user
from harness.paths import TINY
from harness.workers import run_worker, started

PROMPT = ids(3)
# Hot enough that two sampled answers are never alike.
HOT = {"do_sample": True, "temperature": 5.0}
SHORT = {"max_tokens": 8, "ignore_eos": True}


def model_with(folder, generation_config, **config):
    """The tiny model with this generation_config.json, or none, and more in its config.json."""
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    if generation_config is None:
        (folder / "generation_config.json").unlink()
    else:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    config = json.loads((TINY / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def serving(folder, generation_config, **config):
    model = model_with(folder, generation_config, **config)
    with started("decode", model=model) as worker, worker.client() as client:
        yield worker, client


def texts(reply):
    return [choice.text for choice in reply.choices]


def test_top_k_of_one_makes_every_way_in_greedy_unless_the_request_says_otherwise(tmp_path, alone):
    messages = user("What is a page?")
    greedy = alone.generate(messages, temperature=0, **SHORT).text
    with serving(tmp_path, HOT | {"top_k": 1}) as (worker, client):

        def over_http(**fields):
            body = {"messages": messages, "n": 8, **SHORT, **fields}
            answer = json.loads(http(worker.url + "/v1/chat/completions", body)[1])
            return {choice["message"]["content"] for choice in answer["choices"]}

        def by_command(*flags):
            flags += ("-n", 8, "--max-tokens", 8, "--ignore-eos", "--prompt", "What is a page?")
            answer = command_json(worker.grpc, "generate", "--chat", *flags)
            return {choice["text"] for choice in answer["choices"]}

        assert texts(client.generate(messages, n=8, **SHORT)) == [greedy] * 8
        assert "".join(piece.text for piece in client.stream(messages, **SHORT)) == greedy
        assert client.create_session().generate(messages, **SHORT).text == greedy
        with client.interact(messages, **SHORT) as interaction:
            list(interaction)
            assert interaction.text == greedy
        assert over_http() == by_command() == {greedy}

        assert len(set(texts(client.generate(messages, n=8, top_k=0, **SHORT)))) == 8
        assert len(over_http(top_k=-1)) == len(by_command("--top-k", "0")) == 8


def test_each_setting_acts_as_it_would_in_a_request_and_a_neutral_value_turns_it_off(
    tmp_path, alone
):
    # Each of the filters is the narrowest at some step.
    settings = {"temperature": 3.0, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    settings["repetition_penalty"] = 1.5
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    options = {"seed": 1, "n": 8, "max_tokens": 16, "ignore_eos": True}
    with serving(tmp_path, {"do_sample": True, **settings}) as (_, client):
        answers = set()
        for given in [{}, *({name: value} for name, value in neutral.items())]:
            answer = texts(client.generate(PROMPT, **given, **options))
            assert answer == texts(alone.generate(PROMPT, **settings | given, **options)), given
            answers.add(tuple(answer))
    assert len(answers) == 6


def test_a_model_that_turns_sampling_off_is_greedy_until_a_request_gives_a_temperature(
    tmp_path, alone
):
    with serving(tmp_path, HOT | {"do_sample": False}) as (_, client):
        greedy = alone.generate(PROMPT, temperature=0, **SHORT).text
        assert texts(client.generate(PROMPT, n=8, **SHORT)) == [greedy] * 8
        assert len(set(texts(client.generate(PROMPT, n=8, temperature=5, **SHORT)))) == 8


@pytest.mark.parametrize(("generation_config", "num_answers"), [(None, 1), (HOT, 8)])
def test_config_json_counts_only_without_a_generation_config(
    tmp_path, generation_config, num_answers
):
    with serving(tmp_path, generation_config, top_k=1, **HOT) as (_, client):
        assert len(set(texts(client.generate(PROMPT, n=8, **SHORT)))) == num_answers


def test_the_models_lengths_hold_unless_the_request_has_its_own(tmp_path):
    with serving(tmp_path, {"max_new_tokens": 5, "min_new_tokens": 3}) as (worker, client):

        def length(**options):
            return client.generate(PROMPT, **options).usage.completion_tokens

        assert length(ignore_eos=True) == 5
        assert length(ignore_eos=True, max_tokens=9) == length(min_tokens=9) == 9
        assert length(max_tokens=2) == 2
        assert length(logit_bias={2: 100}) == 4
        assert length(logit_bias={2: 100}, min_tokens=0) == 1
        answer = http(worker.url + "/v1/completions", {"prompt": PROMPT, "ignore_eos": True})[1]
        assert json.loads(answer)["usage"]["completion_tokens"] == 5


def test_the_models_suppressed_tokens_and_stop_strings_hold(tmp_path, alone):
    likeliest = alone.generate(PROMPT, temperature=0, **SHORT).choices[0].token_ids[0]
    settings = {"do_sample": False, "suppress_tokens": [likeliest, 5000]}
    with serving(tmp_path, settings | {"stop_strings": alone.detokenize([300])}) as (
        worker,
        client,
    ):

        def tokens(**options):
            return client.generate(PROMPT, max_tokens=3, **options).choices[0].token_ids

        assert likeliest not in tokens()
        assert tokens(logit_bias={likeliest: 0})[0] == likeliest
        assert tokens(logit_bias={300: 100}) == [300]
        assert tokens(logit_bias={300: 100}, stop="never") == [300] * 3
        body = {"prompt": PROMPT, "max_tokens": 3, "logit_bias": {300: 100}, "stop": []}
        answer = json.loads(http(worker.url + "/v1/completions", body)[1])
        assert answer["usage"]["completion_tokens"] == 3


def test_a_bad_setting_stops_the_start_and_an_unsupported_one_is_named(tmp_path):
    model = model_with(tmp_path / "model", {"num_beams": 1, "no_repeat_ngram_size": 3})
    with started("decode", "--log-level", "warning", model=model) as worker:
        warnings = worker.log()
    assert ("no_repeat_ngram_size" in warnings, "num_beams" in warnings) == (True, False)

    model_with(model, {"temperature": "hot"})
    result = run_worker("decode", model=model)
    assert result.returncode != 0
    assert 'generation_config.json: temperature is "hot"' in result.stderr
