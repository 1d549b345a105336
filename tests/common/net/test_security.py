"""TLS and keys."""

import contextlib
import http.client as http_client
import json
import shutil
import ssl
import time

import pytest

import kvrelay
from harness.addresses import HTTP_PORT
from harness.calls import GREEDY, answer_of, command, http, ids
from harness.paths import BIN
from harness.processes import eventually, output_of
from harness.security import ADA, ADAS_OTHER, BOB, PEER_NAME, WORKERS, Authority, admits
from harness.workers import run_worker


@pytest.fixture
def new_authority(tmp_path_factory):
    return lambda: Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "api").write_bytes(
        f"\ufeff# ours\r\n{ADA} ada\r\n{ADAS_OTHER}\tada # spare\n\n{BOB}".encode()
    )
    (tmp_path / "workers").write_text(WORKERS + "\n")
    return "--worker-key-file", tmp_path / "workers", "--api-keys-file", tmp_path / "api"


def https(worker, tls, body=None):
    """The text of the answer, or None if TLS fails."""
    context = ssl.create_default_context(cafile=tls.ca)
    context.check_hostname = False
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    connection = http_client.HTTPSConnection(worker.host, HTTP_PORT, context=context, timeout=30)
    with contextlib.closing(connection), contextlib.suppress(ssl.SSLError, ConnectionError):
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", **(body or {})}))
        return connection.getresponse().read().decode()
    return None


@pytest.mark.sanitized
def test_kv_sessions_and_http_all_go_over_mutual_tls(fleet, alone, new_authority):
    authority = new_authority()
    prefill = fleet.prefill(*authority.flags())
    first, second = fleet.peers(2, *authority.flags(), prefill=[prefill])
    session = fleet.client(first, tls=authority.tls()).create_session()
    reply = session.generate(ids(100), **GREEDY)
    assert reply.usage.remote_tokens == 99
    assert answer_of(reply) == answer_of(alone.generate(ids(100), **GREEDY))
    assert fleet.client(second, tls=authority.tls()).session(session.id).info().epoch == 1
    long = {"prompt": ids(1500), "stream": True, "max_tokens": 300, "ignore_eos": True}
    assert https(first, authority.tls(), long).endswith("data: [DONE]\n\n")
    assert first.probe("/health") == 200

    client_flags = ["--target", first.grpc, *authority.flags("--tls-ca")]
    output_of(BIN / "kvrelay", "info", *client_flags)
    load = ["--requests", "2", "--rate", "50", "--prompt-tokens", "20", "--output-tokens", "4"]
    output_of(BIN / "kvrelay-load", *client_flags, *load)
    assert "No match found for server name" not in prefill.log() + first.log()


def test_each_side_refuses_a_certificate_that_it_does_not_trust(fleet, new_authority):
    ours, theirs = new_authority(), new_authority()
    decode = fleet.decode(*ours.flags(), prefill=[fleet.prefill(*theirs.flags("--tls-ca"))])
    assert not admits(decode)
    for tls in (
        kvrelay.Tls(ours.ca, peer_name=PEER_NAME),
        kvrelay.Tls(ours.ca, theirs.cert, theirs.key, PEER_NAME),
        kvrelay.Tls(theirs.ca, ours.cert, ours.key, PEER_NAME),
    ):
        assert (admits(decode, tls=tls), https(decode, tls)) == (False, None)
    usage = fleet.client(decode, tls=ours.tls()).generate(ids(30), **GREEDY).usage
    assert (usage.remote_tokens, bool(usage.fallback)) == (0, True)


def test_without_a_client_ca_a_client_needs_no_certificate(fleet, new_authority):
    authority = new_authority()
    decode = fleet.decode(*authority.flags("--tls-ca"))
    tls = kvrelay.Tls(authority.ca, peer_name=PEER_NAME)
    assert admits(decode, tls=tls)
    assert "choices" in https(decode, tls)


def test_a_worker_under_another_name_gets_no_prompt(fleet, new_authority):
    authority = new_authority()
    prefill = fleet.prefill(*authority.flags())
    decode = fleet.decode(*authority.flags(), "--tls-peer-name", "other.test", prefill=[prefill])
    assert fleet.client(decode, tls=authority.tls()).generate(ids(30), **GREEDY).usage.fallback
    assert prefill.metric("handoffs_total") == 0


def test_new_certificates_take_effect_without_a_restart(fleet, new_authority):
    live, new = new_authority(), new_authority()
    prefill = fleet.prefill(*live.flags())
    decode = fleet.decode(*live.flags(), prefill=[prefill])
    assert not admits(decode, tls=new.tls())
    shutil.copytree(new.folder, live.folder, dirs_exist_ok=True)
    eventually(lambda: admits(decode, tls=new.tls()) and https(decode, new.tls()))
    prefill.stop()
    prefill.start()
    client, firsts = fleet.client(decode, tls=new.tls()), iter(range(900))
    eventually(lambda: client.generate(ids(30, next(firsts)), **GREEDY).usage.remote_tokens)


@pytest.mark.parametrize("damage", ["empty", "missing", "another key"])
def test_a_bad_certificate_on_disk_leaves_the_good_one_in_use(
    fleet, new_authority, tmp_path, damage
):
    live = new_authority()
    copy = shutil.copytree(live.folder, tmp_path / "copy")
    tls = kvrelay.Tls(copy / "ca.pem", copy / "cert.pem", copy / "key.pem", PEER_NAME)
    decode = fleet.decode(*live.flags())
    if damage == "missing":
        live.key.unlink()
    else:
        live.key.write_bytes(b"" if damage == "empty" else new_authority().key.read_bytes())
    eventually(lambda: https(decode, tls) and "stays in use" in decode.log())
    time.sleep(1.5)
    assert admits(decode, tls=tls)
    assert https(decode, tls)


@pytest.mark.sanitized
def test_every_call_needs_a_key(fleet, keys, tmp_path):
    decode = fleet.decode(*keys)
    session_id = fleet.client(decode, api_key=ADA).create_session().id
    for key in (None, "x" * 16, WORKERS):
        client = fleet.client(decode, api_key=key)
        session = client.session(session_id)
        for call, *arguments in [
            (client.generate, "a"),
            (list, client.stream("a")),
            (list, client.interact("a")),
            (client.tokenize, "a"),
            (client.detokenize, [1]),
            (client.embed, "a"),
            (client.model_info,),
            (client.cache_stats,),
            (client.list_sessions,),
            (session.info,),
            (session.save, tmp_path / "out"),
        ]:
            with pytest.raises(kvrelay.UnauthenticatedError):
                call(*arguments)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        for path, body in [("/v1/models", None), ("/v1/completions", {}), ("/tokenize", {})]:
            status, text = http(decode.url + path, body, headers)
            assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    assert http(decode.url + "/v1/models", None, {"Authorization": f"bearer {BOB}"})[0] == 200
    assert http(decode.url + "/health")[0] == 200
    assert command(decode.grpc, "info", "--api-key", BOB).returncode == 0


def test_a_keys_sessions_and_prefixes_are_invisible_to_others(fleet, keys, tmp_path):
    prefill = fleet.prefill(*keys[:2])
    first, second = fleet.peers(2, *keys, prefill=[prefill], state=tmp_path)
    ada, bob = (fleet.client(first, api_key=key) for key in (ADA, BOB))
    assert ada.generate(ids(100), **GREEDY).usage.remote_tokens == 99
    assert bob.generate(ids(100), **GREEDY).usage.cached_tokens == 0
    assert prefill.metric("cached_tokens_total") == 0
    assert (
        fleet.client(first, api_key=ADAS_OTHER).generate(ids(100), **GREEDY).usage.cached_tokens
        == 96
    )

    session = ada.create_session("notes")
    session.append(ids(100, 11))
    assert bob.generate(ids(100, 11), **GREEDY).usage.cached_tokens == 0
    first.stop()
    first.start()
    for worker in (first, second):
        intruder = fleet.client(worker, api_key=BOB)
        assert intruder.list_sessions().sessions == []
        stolen = intruder.session(session.id)
        for call in (stolen.info, stolen.fork, stolen.pop, stolen.generate, stolen.delete):
            with pytest.raises(kvrelay.NotFoundError):
                call()
        with pytest.raises(kvrelay.NotFoundError):
            stolen.save(tmp_path / "out")
        assert fleet.client(worker, api_key=ADA).find_session("notes").info().tokens == 100
    assert bob.create_session("notes").id != session.id


def test_an_api_key_is_no_workers_credential(fleet, keys, tmp_path):
    prefill = fleet.prefill(*keys[:2])
    with pytest.raises(kvrelay.UnauthenticatedError, match="worker key"):
        kvrelay.save_prefill(prefill.grpc, ids(5), tmp_path / "out", worker_key=ADA)
    kvrelay.save_prefill(prefill.grpc, ids(5), tmp_path / "out", worker_key=WORKERS)

    (owner,) = fleet.peers(1, *keys)
    session = fleet.client(owner, api_key=ADA).create_session()
    (tmp_path / "guess").write_text(ADA)
    impostor = fleet.client(
        fleet.decode("--peers", owner.grpc, "--worker-key-file", tmp_path / "guess"),
        retry_timeout=0,
    )
    with pytest.raises(kvrelay.UnavailableError, match="not a worker key"):
        impostor.session(session.id).info()


def test_keys_are_added_and_revoked_without_a_restart(fleet, keys):
    decode = fleet.decode(*keys)
    keys[3].write_text(f"{BOB}\n{'new' * 6}\n")
    eventually(lambda: admits(decode, api_key="new" * 6))
    assert not admits(decode, api_key=ADA)
    keys[3].write_text("")
    eventually(lambda: not admits(decode, api_key=BOB))


def test_bad_security_flags_are_refused_by_name(keys, new_authority, tmp_path):
    one, other = new_authority(), new_authority()
    (tmp_path / "short").write_text(f"{ADA}\nsecret\n")
    for flags, cause in [
        (["--api-keys-file", tmp_path / "short"], "line 2"),
        (["--api-keys-file", tmp_path / "absent"], "absent"),
        ([*keys[2:], "--peers", "127.0.0.1:1"], "needs --worker-key-file"),
        ([*keys[2:], "--worker-key-file", keys[3]], "is an API key too"),
        (["--tls-cert", one.cert], "go together"),
        (["--tls-client-ca", one.ca], "need --tls-cert"),
        (["--tls-cert", one.cert, "--tls-key", other.key], "PEM key of"),
        (["--tls-cert", one.key, "--tls-key", one.key], "not a PEM certificate"),
    ]:
        result = run_worker("decode", *flags, "--state-dir", "off")
        assert result.returncode in (1, 2)
        assert cause in result.stderr
        assert "secret" not in result.stderr
