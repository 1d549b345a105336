"""Which listeners need keys, and the ways to write a file of them."""

import pytest

import kvrelay
from harness.calls import http, ids
from harness.paths import TINY
from harness.processes import eventually
from harness.security import ADA, BOB, WORKERS, Authority, admits
from harness.workers import run_worker, started

EVERYWHERE = "0.0.0.0:0"
LINES = ["# José's", f"{ADA} josé", "", f"{BOB}\tbob priority=-5 # urgent"]


def check(role, *flags, model=TINY, env=None):
    return run_worker(role, *flags, model=model, env={"KVRELAY_STATE_DIR": "off", **(env or {})})


@pytest.fixture
def key_flags(tmp_path):
    (tmp_path / "api").write_text(ADA)
    (tmp_path / "workers").write_text(WORKERS)
    return {"--api-keys-file": tmp_path / "api", "--worker-key-file": tmp_path / "workers"}


@pytest.mark.parametrize(
    ("role", "flags", "needed"),
    [
        ("decode", ["--listen", EVERYWHERE], "--api-keys-file"),
        ("decode", ["--http", EVERYWHERE], "--api-keys-file"),
        ("prefill", ["--listen", EVERYWHERE], "--worker-key-file"),
    ],
)
def test_listening_beyond_loopback_needs_a_credential_or_consent(
    role, flags, needed, key_flags, tmp_path
):
    refusal = check(role, *flags, model=tmp_path / "absent")
    assert (refusal.returncode, refusal.stdout) == (1, "")
    for word in (flags[0], needed, "--tls-client-ca", "--allow-anonymous"):
        assert word in refusal.stderr

    authority = Authority(tmp_path)
    for remedy in ([needed, key_flags[needed]], authority.flags(), ["--allow-anonymous"]):
        assert check(role, *flags, *remedy, "--check").returncode == 0
    assert check(role, *flags, *authority.flags("--tls-ca"), "--check").returncode == 1
    for value, code in [("1", 0), ("0", 1), ("false", 1)]:
        env = {"KVRELAY_ALLOW_ANONYMOUS": value}
        assert check(role, *flags, "--check", env=env).returncode == code


def test_a_worker_key_alone_does_not_guard_a_decode_workers_sessions(key_flags):
    flags = ["--listen", EVERYWHERE, "--worker-key-file", key_flags["--worker-key-file"]]
    assert "give --api-keys-file" in check("decode", *flags).stderr


def test_probes_and_metrics_need_nothing_anywhere():
    assert check("decode", "--admin", EVERYWHERE, "--check").returncode == 0
    assert check("prefill", "--http", EVERYWHERE, "--check").returncode == 0


def test_an_anonymous_worker_warns_and_answers_to_any_host_but_to_no_page():
    flags = ["--http", EVERYWHERE, "--allow-anonymous"]
    with started("decode", *flags) as decode:
        url = decode.url.replace("0.0.0.0", "127.0.0.1") + "/v1/models"
        assert http(url, None, {"Host": "decode.test"})[0] == 200
        assert http(url, None, {"Host": "evil.test", "Origin": "http://evil.test"})[0] == 403
    assert "anyone who can reach" in decode.log()


def test_sessions_made_without_keys_belong_to_the_owner_named_dash(fleet, tmp_path):
    decode = fleet.decode("--state-dir", tmp_path / "state")
    fleet.client(decode).create_session("notes").append(ids(20))
    decode.stop()
    (tmp_path / "keys").write_text(f"{ADA} -\n{BOB}\n")
    decode.command += ["--api-keys-file", tmp_path / "keys"]
    decode.start()
    assert fleet.client(decode, api_key=ADA).find_session("notes").info().tokens == 20
    assert fleet.client(decode, api_key=BOB).list_sessions().sessions == []


def test_a_worker_key_that_becomes_an_api_key_opens_no_session(fleet, key_flags):
    flags = [word for pair in key_flags.items() for word in pair]
    (owner,) = fleet.peers(1, *flags)
    session = fleet.client(owner, api_key=ADA).create_session()
    key_flags["--api-keys-file"].write_text(f"{ADA}\n{WORKERS}\n")
    eventually(lambda: admits(owner, api_key=WORKERS))
    impostor = fleet.client(fleet.decode("--peers", owner.grpc, *flags[2:]), retry_timeout=0)
    with pytest.raises(kvrelay.UnavailableError, match="an API key too"):
        impostor.session(session.id).info()


@pytest.mark.parametrize(
    ("line_end", "mark", "encoding"),
    [
        ("\r", "", "utf-8"),
        ("\r\n", "\ufeff", "utf-16-le"),
        ("\n", "\ufeff", "utf-16-be"),
        ("\r\n\ufeff", "\ufeff", "utf-8"),  # files of one line each, joined
    ],
)
def test_a_keys_file_means_the_same_however_it_was_saved(fleet, tmp_path, line_end, mark, encoding):
    path, spare = tmp_path / "keys", "spare" * 4
    path.write_text(f"{spare} josé\n", encoding="utf-8")
    decode = fleet.decode("--api-keys-file", path)
    session = fleet.client(decode, api_key=spare).create_session("notes")
    path.write_bytes((mark + line_end.join(LINES)).encode(encoding))
    eventually(lambda: admits(decode, api_key=BOB))
    assert fleet.client(decode, api_key=ADA).find_session("notes").id == session.id
    assert http(decode.url + "/v1/models", None, {"Authorization": f"Bearer {spare}"})[0] == 401


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ADA.encode("utf-16-le"), "not text in UTF-8"),
        (ADA.encode("utf-32"), "not text in UTF-8"),
        (ADA.encode("utf-16")[:-1], "not text in UTF-8"),
        (f"# ours\r{ADA}\u00a0ada".encode(), "line 2: character 17 of the key"),
        (f"\r\n\r\nada {ADA}".encode(), "line 3: the key, which comes first, has 3 characters"),
        (f"{ADA} team a".encode(), "an owner is one word"),
        (f"{ADA} priority=high".encode(), "from -1000 to 1000"),
        (f"{ADA} ada priority=-1001".encode(), "from -1000 to 1000"),
        (f"{ADA} ada\n{ADA} ada priority=1".encode(), "line 2: this key has another"),
        (b"# none yet\n", "holds no key"),
    ],
)
def test_a_bad_keys_file_is_refused_with_its_cause_and_without_its_keys(tmp_path, content, cause):
    (tmp_path / "keys").write_bytes(content)
    result = check("decode", "--api-keys-file", tmp_path / "keys")
    assert (result.returncode, cause in result.stderr, ADA in result.stderr) == (1, True, False)
