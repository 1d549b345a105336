"""`kvrelay pull` and --model, against a hub that misbehaves as real ones and their proxies do."""

import json
import shutil
import time

import pytest

from harness.mock_hub import MODEL, Hub, Reply
from harness.processes import eventually
from harness.workers import run_worker

WEIGHTS = "model.safetensors"
TEMPLATE = "chat_template.jinja"


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    yield hub
    hub.close()


def assert_pulled(hub, result, names=(WEIGHTS, TEMPLATE, "config.json")):
    assert result.returncode == 0, result.stderr
    for name in names:
        assert (hub.snapshot / name).read_bytes() == hub.files[name], name


def set_config(hub, **keys):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | keys).encode()


def partial_files(hub):
    return list((hub.repo / "blobs").glob("*.incomplete"))


def test_two_pulls_whose_locks_exclude_nobody_both_end_with_the_right_file(hub):
    inner = []

    def pull_again():
        eventually(lambda: any(file.stat().st_size for file in partial_files(hub)))
        hub.tamper = lambda request, reply: None
        shutil.rmtree(hub.home / "hub/.locks")  # so that the second pull locks other files
        inner.append(hub.pull())

    def pause_the_weights(request, reply):
        if (request.method, request.name) == ("GET", WEIGHTS):
            reply.midway = pull_again

    hub.tamper = pause_the_weights
    outer = hub.pull()
    assert_pulled(hub, inner[0])
    assert_pulled(hub, outer)
    assert partial_files(hub) == []


@pytest.mark.parametrize("name", [WEIGHTS, TEMPLATE])
@pytest.mark.parametrize("is_from_another_program", [False, True])
def test_a_cached_file_of_the_wrong_size_is_fetched_again(hub, name, is_from_another_program):
    assert_pulled(hub, hub.pull())
    with (hub.snapshot / name).open("ab") as file:
        file.write(b"appended twice")
    if is_from_another_program:
        shutil.rmtree(hub.repo / ".kvrelay", ignore_errors=True)
    hub.requests.clear()
    assert_pulled(hub, hub.pull())
    assert hub.downloads() == [name]


def test_a_cached_file_of_the_wrong_size_is_not_used_offline(hub):
    assert_pulled(hub, hub.pull())
    (hub.snapshot / TEMPLATE).write_text("cut")
    assert f"the cached {TEMPLATE} has 3 bytes" in hub.pull(HF_HUB_OFFLINE="1").stderr


def test_only_the_hubs_own_word_marks_a_file_as_absent(hub):
    hub.tamper = lambda request, reply: Reply(404) if request.name == TEMPLATE else None
    result = hub.pull()
    assert_pulled(hub, result, [WEIGHTS])
    absent = hub.repo / ".no_exist" / hub.commit
    assert not (absent / TEMPLATE).exists()
    assert (absent / "special_tokens_map.json").exists()
    assert f"going without {TEMPLATE}" in result.stderr

    hub.tamper = lambda request, reply: None
    assert_pulled(hub, hub.pull())


def test_a_single_stray_404_costs_no_file(hub):
    strays = {TEMPLATE: Reply(404)}
    hub.tamper = lambda request, reply: strays.pop(request.name, None)
    assert_pulled(hub, hub.pull())


def test_a_wrong_mark_of_absence_from_another_program_is_removed(hub):
    mark = hub.repo / ".no_exist" / hub.commit / TEMPLATE
    mark.parent.mkdir(parents=True)
    mark.touch()
    assert_pulled(hub, hub.pull())
    assert not mark.exists()


@pytest.mark.parametrize("variables", [{}, {"HF_TOKEN": "secret"}])
def test_no_token_is_sent_if_implicit_tokens_are_disabled(hub, variables):
    (hub.home / "token").write_text("secret\n")
    assert_pulled(hub, hub.pull(HF_HUB_DISABLE_IMPLICIT_TOKEN="1", **variables))
    assert {request.headers.get("Authorization") for request in hub.requests} == {None}
    assert_pulled(hub, hub.pull(**variables))
    assert hub.requests[-1].headers["Authorization"] == "Bearer secret"

    hub.tamper = lambda request, reply: Reply(401, {"X-Error-Code": "GatedRepo"})
    refused = hub.pull("org/gated", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in refused.stderr


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("HEAD", {"RateLimit": '"resolvers";r=0;t=1', "Retry-After": "9000"}),
        ("GET", {"RateLimit": '"resolvers";r=7;t=9000', "Retry-After": "1"}),
    ],
)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, method, headers):
    times = []

    def limit(request, reply):
        if (request.method, request.name) == (method, WEIGHTS):
            times.append(time.monotonic())
            return Reply(429, headers) if len(times) == 1 else None
        return None

    hub.tamper = limit
    result = hub.pull()
    assert_pulled(hub, result)
    assert "HTTP 429; waiting 2 s" in result.stderr
    assert times[1] - times[0] >= 2


def test_a_rate_limit_of_hours_is_reported_at_once(hub):
    hub.tamper = lambda request, reply: Reply(429, {"Retry-After": "9000"})
    assert "try again in 9000 s" in hub.pull().stderr
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "Invalid credentials in Authorization header"),
        (403, "Access to this resource is disabled."),
        (400, "Unknown region"),
    ],
)
def test_the_hubs_own_explanation_is_passed_on(hub, status, message):
    hub.tamper = lambda request, reply: Reply(status, {"X-Error-Message": message})
    error = hub.pull().stderr
    assert message in error
    assert "spelling" not in error


def test_a_repository_whose_commits_have_64_digits_is_pulled_and_can_be_pinned(hub):
    hub.commit = "d" * 64
    assert_pulled(hub, hub.pull())
    hub.requests.clear()
    assert_pulled(hub, hub.pull(f"{MODEL}@{hub.commit}"))
    assert hub.requests == []


def test_a_mirror_need_not_give_lengths_and_its_files_are_still_checked(hub):
    def without_length(request, reply):
        del reply.headers["Content-Length"]

    def cut_short(request, reply):
        without_length(request, reply)
        if request.name == WEIGHTS:
            reply.body = reply.body[:-1]

    hub.tamper = cut_short
    assert "its checksum is" in hub.pull().stderr
    hub.tamper = without_length
    assert_pulled(hub, hub.pull())


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ({"model_type": "mamba"}, {}, "mamba"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, {}, "configuration_files"),
        ({}, {"adapter_config.json": b"{}"}, "adapter_config.json"),
        ({}, {"tokenizer.json": b'{"model": {"type": "WordPiece"}}'}, "tokenizer.json"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, config, files, cause):
    set_config(hub, **config)
    hub.files |= files
    worker = run_worker(
        "decode", model=MODEL, env=hub.environment(HF_HUB_DISABLE_PROGRESS_BARS="1")
    )
    for result in (worker, hub.pull(HF_HUB_DISABLE_PROGRESS_BARS="1")):
        assert result.returncode == 1
        assert cause in result.stderr
    assert WEIGHTS not in hub.downloads()


def test_the_weights_that_the_config_names_are_the_ones_fetched(hub):
    set_config(hub, transformers_weights="tuned/weights.safetensors")
    hub.files["tuned/weights.safetensors"] = b"other weights"
    assert_pulled(hub, hub.pull(), ["tuned/weights.safetensors"])
    assert WEIGHTS not in hub.downloads()
    assert hub.pull(HF_HUB_OFFLINE="1").returncode == 0
