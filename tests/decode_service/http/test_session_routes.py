"""The routes under /v1/sessions, with gRPC's answers as the expected ones."""

import json
import re

import pytest

from harness.calls import GREEDY, command, http, open_http, user
from harness.processes import eventually
from harness.security import ADA, BOB
from harness.workers import started

TURN = {"sampling": {"temperature": 0}, "stopping": {"max_tokens": 12, "ignore_eos": True}}


class Routes:
    """The session routes of one worker, for one caller."""

    def __init__(self, worker, headers=None):
        self.url, self.headers = f"{worker.url}/v1/sessions", headers

    def send(self, path, body=None, method=None):
        return http(self.url + path, body, self.headers, method)

    def __call__(self, path, body=None, method=None):
        status, text = self.send(path, body, method)
        assert status == 200, text
        return json.loads(text)

    def create(self, text=None, **fields):
        """The path of a new session."""
        path = "/" + self("", fields)["session"]["id"]
        if text:
            self(f"{path}/append", {"text": text})
        return path

    def tokens(self, path):
        return self(f"{path}?with_contents=true")["token_ids"]

    def download(self, path, body=b""):
        with open_http(self.url + path, body, self.headers) as response:
            assert response.status == 200, response.read()
            return response.read()


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("staged")


@pytest.fixture(scope="module")
def worker(temporary):
    with started("decode", env={"TMPDIR": str(temporary)}) as worker:
        yield worker


@pytest.fixture
def routes(worker):
    return Routes(worker)


@pytest.mark.sanitized
def test_a_chat_turn_gives_grpcs_answer_whole_and_streamed(routes, alone):
    expected = alone.generate(user("What is a page?"), **GREEDY).choices[0]
    body = {**TURN, "chat": {"messages": user("What is a page?")}, "logprobs": 1}
    whole, streamed = routes.create(), routes.create()
    (choice,) = routes(f"{whole}/generate", body)["choices"]
    assert (choice["text"], choice["token_ids"]) == (expected.text, expected.token_ids)
    assert (len(choice["logprobs"]), choice["finish_reason"]) == (12, "FINISH_REASON_LENGTH")

    text = routes.send(f"{streamed}/generate", {**body, "stream": True})[1]
    *pieces, last = re.findall("data: (.*)\n\n", text)
    assert last == "[DONE]"
    assert "".join(json.loads(each)["choices"][0]["text"] for each in pieces) == expected.text
    for path in (whole, streamed):
        messages = routes(f"{path}?with_contents=true")["messages"]
        assert [each["content"] for each in messages] == ["What is a page?", expected.text]


def test_sessions_are_forked_edited_listed_and_deleted(routes):
    parent = routes.create("A KV cache holds keys and values", name="a b&c")
    tokens = routes.tokens(parent)
    fork = "/" + routes(f"{parent}/fork", {"length": 5})["session"]["id"]
    routes(f"{fork}/edit", {"remove": {"start": 1, "stop": 3}})
    assert (routes.tokens(parent), routes.tokens(fork)) == (tokens, tokens[:1] + tokens[3:5])
    assert ["/" + each["id"] for each in routes("?name=a+b%26c")["sessions"]] == [parent]
    assert routes.send(f"{fork}?only_if_empty=true", method="DELETE")[0] == 400
    assert routes(fork, method="DELETE") == {}
    assert routes.send(fork)[0] == 404


def test_a_faulty_request_is_refused_and_changes_nothing(routes):
    path = routes.create("A page", name="taken")
    before = routes.tokens(path)
    for target, body, status, word in [
        ("", {"name": "taken"}, 409, "taken"),
        ("", [], 400, "JSON object"),
        (f"{path}/fork", {"lenght": 1}, 400, "lenght"),
        (f"{path}/edit", {"pop": "many"}, 400, "many"),
        (f"{path}/edit", {"pop": 1, "session_id": "other"}, 400, "twice"),
        (f"{path}/generate", {**TURN, "n": 2}, 400, "n "),
        (f"{path}/generate", {**TURN, "n": -1, "stream": True}, 400, "n "),
        (f"{path}/generate", {**TURN, "session_revision": 99}, 409, "revision"),
        (f"{path}/generate", {"token_ids": {"ids": [5] * 3000}, "stream": True}, 400, "too long"),
        (f"{path}?with_contents=1", None, 400, "true or false"),
        (f"{path}?contents=true", None, 400, "contents"),
        ("/%ff", None, 400, "UTF-8"),
        ("/absent/generate", {**TURN, "stream": True}, 404, "absent"),
        (path, {}, 405, "DELETE, GET"),
        ("/import", b"not a state file", 400, "the body"),
        ("/import", bytes(17 << 20), 413, "16"),
    ]:
        answer = routes.send(target, body)
        assert answer[0] == status and word in json.loads(answer[1])["error"]["message"], answer
    assert routes.tokens(path) == before


def test_a_retry_with_the_same_idempotency_key_takes_effect_once(worker, routes):
    retrying = Routes(worker, {"Idempotency-Key": "first"})
    path = retrying.create()
    assert retrying.create() == path
    for _ in range(2):
        retrying(f"{path}/append", {"token_ids": {"ids": [5, 6]}})
    assert routes.tokens(path) == [5, 6]
    retrying.headers["Idempotency-Key"] = "second"
    assert [retrying.send(f"{path}/generate", TURN)[0] for _ in range(2)] == [200, 409]
    retrying.headers["Idempotency-Key"] = "x" * 65
    assert retrying.send("", {})[0] == 400


@pytest.mark.sanitized
def test_files_are_those_of_the_command(worker, routes, path, temporary):
    source = routes.create(name="source")
    routes(f"{source}/append", {"token_ids": {"ids": [7] * 500}})
    assert command(worker.grpc, "session", "export", "source", path).returncode == 0
    file = routes.download(f"{source}/export")
    assert file == path.read_bytes()

    both = [source[1:], routes.create("Another")[1:]]
    dense = routes.download("/export", {"session_ids": both, "dense": True})
    copies = routes("/import?names=one&names=two", dense)["sessions"]
    assert [each["name"] for each in copies] == ["one", "two"]
    answers = [routes(f"/{id}/generate", TURN)["choices"] for id in (both[0], copies[0]["id"])]
    assert answers[0] == answers[1]

    assert routes.send(f"/import?session_id={both[1]}", file)[0] == 400
    routes(f"/import?session_id={both[1]}&replace=true", file)
    assert routes.tokens(f"/{both[1]}") == [7] * 500
    status, text = routes.send("/import", file[:-1] + bytes([file[-1] ^ 1]))
    assert (status, "corrupt" in text) == (400, True)
    # The worker removes an import's file just after it has answered.
    eventually(lambda: not list(temporary.iterdir()))


def test_a_session_shows_only_to_its_owner_whichever_header_has_the_key(fleet, tmp_path):
    (tmp_path / "keys").write_text(f"{ADA} ada\n{BOB} bob")
    worker = fleet.decode("--api-keys-file", tmp_path / "keys")
    path = Routes(worker, {"Authorization": f"Bearer {ADA}"}).create("Secret")
    assert Routes(worker, {"x-api-key": ADA}).tokens(path)
    bob = Routes(worker, {"x-api-key": BOB})
    assert bob("")["sessions"] == []
    assert bob.send(path)[0] == bob.send(path, method="DELETE")[0] == 404
    assert {bob.send(f"{path}/{verb}", {})[0] for verb in ("generate", "fork", "export")} == {404}
    for headers in (None, {"x-api-key": "wrong"}):
        assert Routes(worker, headers).send(path)[0] == 401


def test_a_broken_turn_resumes_at_a_peer_and_takes_effect_once(fleet, alone):
    workers = fleet.peers(2)
    first, second = map(Routes, workers)
    path = first.create()
    first(f"{path}/append", {"token_ids": {"ids": [5, 6, 7]}})
    assert ["/" + each["id"] for each in second("")["sessions"]] == [path]

    # The window lets the first try run until its client leaves. The second stops soon after.
    body = {"sampling": {"seed": 4}, "stream": True, "resumable": True}
    endless = {"stopping": {"max_tokens": 1 << 24, "ignore_eos": True}}
    endless["window"] = {"sink": 1, "recent": 4}
    with open_http(f"{first.url}{path}/generate", {**body, **endless}) as response:
        text = b"".join(response.readline() for _ in range(12)).decode()
    body |= {"stopping": TURN["stopping"], "resume": re.findall("id: (.*)\n.*\n\n", text)}
    status, rest = second.send(f"{path}/generate", body)
    assert status == 200, rest

    pieces = [json.loads(each) for each in re.findall("data: ({.*)\n\n", text + rest)]
    expected = alone.generate([5, 6, 7], seed=4, max_tokens=12, ignore_eos=True).choices[0]
    assert [each["choices"][0]["token_ids"][0] for each in pieces] == expected.token_ids
    assert first.tokens(path) == [5, 6, 7, *expected.token_ids]
    assert second.send(f"{path}/generate", body)[0] == 409
