"""Who may send an HTTP request, by its Origin and Host, and the ways to spell its target."""

import contextlib
import http.client as http_client
import json
import signal
import socket

import grpc
import pytest

from harness.addresses import ADMIN_PORT, HTTP_PORT
from harness.processes import eventually
from harness.workers import Fleet, run_worker

PAGE, OTHER_PAGE, FOREIGN_PAGE = "https://app.test", "http://localhost:3000", "https://evil.test"
KEY = "k" * 16
BODY = json.dumps({"prompt": "a", "max_tokens": 2})


@pytest.fixture(scope="module")
def workers():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def plain(workers):
    return workers.decode("--served-model-name", "tiny")


@pytest.fixture(scope="module")
def for_pages(workers, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEY)
    origins = ["--allow-origin", "HTTPS://App.test:443/", "--allow-origin", f"{OTHER_PAGE},null"]
    return workers.decode(*origins, "--api-keys-file", keys)


def ask(worker, method, target, body=None, port=HTTP_PORT, **headers):
    """The answer, with its body as `text`. Underscores in a header's name become dashes."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(http_client.HTTPConnection(worker.host, port, timeout=60)) as link:
        link.request(method, target, body, headers)
        answer = link.getresponse()
        answer.text = answer.read().decode()
    return answer


@pytest.mark.parametrize("origin", [FOREIGN_PAGE, OTHER_PAGE, "null"])
def test_a_web_page_cannot_use_a_worker(plain, origin):
    before = plain.metric("generated_tokens_total")
    answer = ask(plain, "POST", "/v1/completions", BODY, Origin=origin, Content_Type="text/plain")
    assert (answer.status, f"--allow-origin {origin}" in answer.text) == (403, True)
    assert "Access-Control-Allow-Origin" not in answer.headers
    assert ask(plain, "OPTIONS", "/v1/completions", Origin=origin).status == 403
    assert plain.metric("generated_tokens_total") == before


@pytest.mark.parametrize(
    "host", ["evil.test:8100", "127.0.0.1.evil.test", "localhost.evil.test", "localhost@evil.test"]
)
def test_a_page_that_points_its_name_at_loopback_reads_nothing(plain, host):
    answer = ask(plain, "GET", "/v1/models", Host=host)
    assert (answer.status, "--allow-origin" in answer.text) == (403, True)
    own_origin = {"Host": host, "Origin": f"http://{host}"}
    assert ask(plain, "POST", "/v1/completions", BODY, **own_origin).status == 403


def test_every_port_of_both_roles_refuses_foreign_hosts_and_origins(workers, plain):
    for worker in (plain, workers.prefill()):
        for port in (HTTP_PORT, ADMIN_PORT):
            assert ask(worker, "GET", "/metrics", port=port, Host="evil.test").status == 403
            assert ask(worker, "GET", "/metrics", port=port, Origin=FOREIGN_PAGE).status == 403
    with grpc.insecure_channel(plain.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/kvrelay.v1.InferenceService/GetModelInfo")
        with pytest.raises(grpc.RpcError, match="--allow-origin"):
            call(b"", metadata=[("origin", FOREIGN_PAGE)], timeout=30)


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:8100", "ui.localhost:1", "127.0.0.1:9000", "[::1]:8100"]
)
def test_the_names_of_this_machine_are_served(plain, host):
    answer = ask(plain, "POST", "/v1/completions", BODY, Host=host, Content_Type="text/plain")
    assert answer.status == 200


def test_a_page_of_the_worker_itself_is_served(plain):
    assert ask(plain, "POST", "/v1/completions", BODY, Origin=plain.url).status == 200


def test_with_a_key_the_workers_page_may_be_at_any_name(for_pages):
    def status(origin, key=KEY):
        headers = {"Host": "llm.test", "Origin": origin, "Authorization": f"Bearer {key}"}
        return ask(for_pages, "POST", "/v1/completions", BODY, **headers).status

    assert [status("https://llm.test"), status("http://llm.test")] == [200, 200]
    assert [status("https://llm.test:444"), status(FOREIGN_PAGE)] == [403, 403]
    assert status("http://llm.test", key="another") == 403


def test_a_reverse_proxy_may_keep_its_host_with_a_key_or_an_allowed_origin(for_pages):
    key = {"Authorization": f"Bearer {KEY}"}
    assert ask(for_pages, "GET", "/v1/models", Host="llm.test", **key).status == 200
    assert ask(for_pages, "GET", "/health", Host="app.test").status == 200
    assert (
        ask(for_pages, "GET", "/metrics", Host="llm.test", Authorization="Bearer x").status == 403
    )


@pytest.mark.parametrize("origin", [PAGE, OTHER_PAGE, "null"])
def test_a_preflight_from_an_allowed_page_needs_no_key(for_pages, origin):
    names = "authorization,content-type,x-stainless-os"
    wishes = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    answer = ask(for_pages, "OPTIONS", "/v1/chat/completions", Origin=origin, **wishes)
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (204, origin)
    assert "POST" in answer.headers["Access-Control-Allow-Methods"]
    assert answer.headers["Access-Control-Allow-Headers"] == names


def test_an_allowed_page_can_read_answers_streams_and_errors(for_pages):
    key = {"Authorization": f"Bearer {KEY}"}
    for status, path, body, headers in [
        (200, "/v1/completions", BODY, key),
        (200, "/v1/completions", json.dumps({"prompt": "a", "stream": True}), key),
        (401, "/v1/completions", BODY, {}),
        (404, "/nothing", BODY, key),
        (413, "/v1/completions", None, {"Content-Length": str(1 << 30)}),
    ]:
        answer = ask(for_pages, "POST", path, body, Origin=PAGE, **headers)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
        assert answer.headers["Vary"] == "Origin"
        assert "Retry-After" in answer.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("origin", ["http://app.test", f"{PAGE}:8443", f"{PAGE}.evil.test"])
def test_an_origin_is_allowed_only_with_its_scheme_host_and_port(for_pages, origin):
    assert ask(for_pages, "GET", "/health", Origin=origin).status == 403


def test_a_star_allows_every_page_but_not_its_visitors_certificates(fleet):
    decode = fleet.decode(env={"KVRELAY_ALLOW_ORIGIN": "*"})
    answer = ask(decode, "GET", "/v1/models", Origin=FOREIGN_PAGE, Host="any.test")
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, FOREIGN_PAGE)
    assert "Access-Control-Allow-Credentials" not in answer.headers


@pytest.mark.parametrize("origin", ["app.test", "https://app.test/chat", "https://*.app.test"])
def test_an_origin_that_no_browser_sends_is_refused_at_the_start(origin):
    result = run_worker("decode", "--allow-origin", origin)
    assert (result.returncode, "SCHEME://HOST[:PORT]" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "target",
    [
        "http://localhost:8100/v1/models",
        "HTTP://[::1]/v1/models/?next=/v1/models/x",
        "/v1/models/",
        "/v1/models?api-version=1&back=http://a/b",
        "/v1/models#top",
        "/v%31/%6dode%6Cs",
        "/../v1/./other/%2E%2e/models",
    ],
)
def test_every_spelling_of_a_path_reaches_it(plain, target):
    answer = ask(plain, "GET", target)
    assert [model["id"] for model in json.loads(answer.text)["data"]] == ["tiny"]


def test_probes_and_posts_take_the_same_spellings(plain):
    for target in ("/health/", "http://localhost/ready?verbose", "http://localhost", "/metrics/"):
        assert ask(plain, "GET", target, port=ADMIN_PORT).status == 200
    assert ask(plain, "POST", "http://localhost/v1/completions/?a=b", BODY).status == 200


@pytest.mark.parametrize(
    ("target", "status"),
    [
        ("/v1%2Fmodels", 404),
        ("/v1/%256dodels", 404),
        ("/v1/models%", 404),
        ("/%ff%00", 404),
        ("v1/models", 400),
        ("ftp://localhost/v1/models", 400),
        ("http://me@localhost/v1/models", 400),
        ("http:///v1/models", 400),
    ],
)
def test_another_target_is_not_taken_for_that_path(plain, target, status):
    answer = ask(plain, "GET", target, Host="localhost")
    assert (answer.status, "error" in json.loads(answer.text)) == (status, True)


def raw(worker, request):
    with socket.create_connection((worker.host, HTTP_PORT), timeout=60) as connection:
        connection.sendall(f"{request}\r\nConnection: close\r\n\r\n".encode())
        return connection.makefile("rb").read().decode()


def test_a_request_has_one_host_and_that_of_its_target_wins(plain):
    assert ask(plain, "GET", "http://evil.test/v1/models", Host="localhost").status == 403
    assert ask(plain, "GET", "http://localhost/v1/models", Host="evil.test").status == 200
    assert " 400 " in raw(plain, "GET /health HTTP/1.1\r\nHost: evil.test\r\nHost: localhost")


@pytest.mark.parametrize("target", ["/", "/v1/models/", "/nothing", "nonsense"])
def test_head_gives_the_head_of_get(plain, target):
    head, body = raw(plain, f"GET {target} HTTP/1.1").split("\r\n\r\n")
    assert body
    assert raw(plain, f"HEAD {target} HTTP/1.1") == head + "\r\n\r\n"


def test_the_root_tells_a_gateway_without_a_key_whether_to_send_traffic(fleet, tmp_path):
    (tmp_path / "keys").write_text(KEY)
    decode = fleet.decode("--api-keys-file", tmp_path / "keys", "--drain-delay", 20)
    assert [ask(decode, "GET", "/", port=port).status for port in (HTTP_PORT, ADMIN_PORT)] == [
        200,
        200,
    ]
    assert ask(decode, "OPTIONS", "*").status == 200
    decode.send(signal.SIGTERM)
    eventually(lambda: ask(decode, "GET", "/").status == 503)
