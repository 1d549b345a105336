"""The chart's pods as processes, made and replaced by Kubernetes' own controllers."""

import contextlib
import json
import secrets
import signal

import pytest
from release import metric
from support import run_tool, values_files, wait_for

from harness.paths import BIN
from harness.processes import Process, run

# A closed loop keeps streams open at every moment, and cannot swamp a slow machine.
LOAD = ["--concurrency=3", "--prompt-tokens=200", "--output-tokens=100", "--spread=0.2", "--json=-"]


def load_job(num_requests):
    args = json.dumps([*LOAD, f"--requests={num_requests}"])
    return "--set=loadTest.enabled=true", f"--set-json=loadTest.args={args}"


def assert_none_failed(report):
    [result] = json.loads(report)["series"][0]["runs"]
    assert [request["error"] for request in result["requests"] if request["error_kind"]] == []
    assert len(result["requests"]) > 20


@contextlib.contextmanager
def under_load(release, tmp_path):
    """From the chart's Job over gRPC, and over HTTP through the Service, which nothing resumes."""
    release.upgrade(*load_job(5000))
    job = wait_for(
        "the Job", lambda: [p.container for p in release.node.pods("load") if p.container]
    )[0]
    report = tmp_path / "http.json"
    flags = [f"--target=http://{release.address}:8100", "--requests=5000", "--seed=1"]
    flags += [f"--api-key={release.key}"]
    with Process(BIN / "kvrelay-load", *LOAD, *flags, f"--json={report}") as http:
        yield
        assert job.process.returncode is None and http.returncode is None, "the load ended early"
        job.send(signal.SIGINT)
        http.send(signal.SIGINT)
        job.process.wait(60)
        http.wait(60)
    assert_none_failed(job.process.stdout)
    assert_none_failed(report.read_text())


def wait_until_all_work(release, role, count):
    release.settle()
    pods = release.node.pods(role)
    assert len(pods) == count
    wait_for(f"work on each {role} pod", lambda: all(metric(p, "handoffs_total") for p in pods))


def test_helm_test_passes_only_while_a_prefill_worker_takes_part(release):
    release.install()
    release.namespace.helm("test")
    # Helm 4.2 would delete it, and then sometimes go on waiting for it to go.
    release.namespace.kubectl("delete", "pod", "kvrelay-test")

    release.upgrade("--set=prefill.replicas=0")
    release.settle()
    assert release.ask("generate", "--prompt=Hello", "--max-tokens=3")["choices"]
    with pytest.raises(AssertionError, match="failed"):
        release.namespace.helm("test")


@pytest.mark.parametrize(
    "values",
    [["--set=decode.state.enabled=false"], values_files("cpu")],
    ids=["deployment", "stateful-set"],
)
def test_scaling_and_replacing_every_worker_fails_no_request(release, tmp_path, values):
    release.install(*values, "--set=prefill.replicas=1,model.cacheClaim=models")
    num_decode = len(release.node.pods("decode"))
    release.ask("generate", "--session=ada", "--prompt=Once upon a time", "--max-tokens=20")
    session = release.ask("session", "info", "ada", "--contents")["contents"]

    with under_load(release, tmp_path):
        for count in 3, 1:
            release.namespace.kubectl("scale", "deployment/kvrelay-prefill", f"--replicas={count}")
            wait_until_all_work(release, "prefill", count)

        old = release.node.pods("prefill") + release.node.pods("decode")
        release.namespace.kubectl("rollout", "restart", "deployments,statefulsets")
        wait_until_all_work(release, "prefill", 1)
        wait_until_all_work(release, "decode", num_decode)
        assert not any(pod.is_alive() for pod in old)

    assert release.ask("session", "info", "ada", "--contents")["contents"] == session


def replace_the_decode_pod(release, *flags):
    old = release.node.pods("decode")
    release.upgrade("--set=image.tag=next", *flags)
    release.settle()
    assert not any(pod.is_alive() for pod in old)


def assert_needs_a_key(release):
    with pytest.raises(AssertionError, match="API key|api-key"):
        release.ask("session", "list", key="")


def test_the_defaults_have_keys_and_a_state_volume_and_an_upgrade_keeps_both(release):
    def claims():
        return [c["metadata"]["uid"] for c in release.namespace.list("persistentvolumeclaims")]

    release.install()
    keys, [claim] = release.namespace.secret("kvrelay-auth"), claims()
    assert_needs_a_key(release)
    before = release.ask("session", "append", "ada", "Once upon a time")

    replace_the_decode_pod(release)
    assert (release.namespace.secret("kvrelay-auth"), claims()) == (keys, [claim])
    assert_needs_a_key(release)
    assert release.ask("session", "info", "ada")["tokens"] == before["tokens"] > 0


def test_the_charts_key_reaches_the_sessions_that_were_made_without_keys(release):
    release.install("--set=auth.allowAnonymous=true")
    before = release.ask("session", "append", "ada", "Once upon a time", key="")
    replace_the_decode_pod(release, "--set=auth.allowAnonymous=false")
    assert_needs_a_key(release)
    assert release.ask("session", "info", "ada")["tokens"] == before["tokens"] > 0


def make_certificate(folder, host):
    def issue(name, *flags):
        new = [
            "openssl",
            "req",
            "-x509",
            "-newkey=ec",
            "-pkeyopt=ec_paramgen_curve:P-256",
            "-nodes",
        ]
        files = [f"-subj=/CN={name}", f"-keyout={name}.key", f"-out={name}.crt"]
        run_tool(*new, *files, *flags, cwd=folder)

    issue("ca")
    issue("tls", "-CA=ca.crt", "-CAkey=ca.key", f"-addext=subjectAltName=DNS:{host}")
    return {name: (folder / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


@pytest.mark.parametrize("mutual", ["false", "true"], ids=["tls", "mutual-tls"])
def test_tls_and_keys_come_from_secrets(release, tmp_path, mutual):
    namespace, key = release.namespace, secrets.token_hex()
    host = f"kvrelay.{namespace.name}.svc"
    namespace.add_secret("kvrelay-tls", make_certificate(tmp_path, host))
    keys = {"api-keys": f"{key} tester\n", "client-key": key, "worker-keys": secrets.token_hex()}
    namespace.add_secret("kvrelay-keys", keys)
    release.install(f"--set=tls.secret=kvrelay-tls,tls.mutual={mutual},auth.secret=kvrelay-keys")

    namespace.helm("test")
    release.upgrade(*load_job(10))
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=90s", "job/kvrelay-load-2")

    def is_served(*flags):
        command = [BIN / "kvrelay", "tokenize", "a", f"--target={release.address}:7100", *flags]
        return run(*command, cwd=tmp_path).returncode == 0

    tls = "--tls", "--tls-ca=ca.crt", f"--tls-peer-name={host}"
    certificate = "--tls-cert=tls.crt", "--tls-key=tls.key"
    assert is_served(*tls, *certificate, f"--api-key={key}")
    assert not is_served(*tls, *certificate)
    assert not is_served(f"--api-key={key}")
    assert is_served(*tls, f"--api-key={key}") == (mutual == "false")


def test_the_workers_know_every_flag_of_the_gpu_values(release):
    on_a_cpu = "--set=flags.device=cpu,flags.transport=auto"
    release.install(*values_files("gpu"), on_a_cpu, "--set=prefill.replicas=1,decode.replicas=1")
    release.namespace.helm("test")
