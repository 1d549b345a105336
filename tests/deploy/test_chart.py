"""What the chart renders, and what a real API server makes of it. No pod runs here."""

import json
import re
import urllib.error

import pytest
from support import CHART, DEPLOY, render, run_tool, selects, values_files, wait_for

ROLES = "prefill", "decode"
EVERYTHING_ELSE = [
    "--set=tls.mutual=true,loadTest.enabled=true,listenHost=[::],service.type=NodePort",
    "--set=model.tokenSecret=hub,model.cacheClaim=models,image.pullSecrets={registry}",
    "--set=gateway.enabled=true,gateway.parentRefs[0].name=edge,gateway.endpointPicker.name=picker",
    "--set=gateway.hostnames={llm.example},monitoring.labels.release=prometheus",
    "--set=env[0].name=NCCL_DEBUG,env[0].value=INFO,decode.podAnnotations.team=a",
    "--set=volumes[0].name=own,volumes[0].configMap.name=own",
    "--set=volumeMounts[0].name=own,volumeMounts[0].mountPath=/own",
    "--set=prefixCache.enabled=true,prefixCache.claim=prefixes,kvEvents.endpoint=tcp://picker:5557",
    "--set=decode.state.storageClass=fast,podSecurityContext.runAsUser=1000660000",
]
# The flags, and how many workers they ask for.
INSTALLS = {
    "defaults": ([], 2),
    "anonymous-in-memory": (["--set=auth.allowAnonymous=true,decode.state.enabled=false"], 2),
    "cpu": (values_files("cpu"), 4),
    "gpu": (values_files("gpu"), 4),
    "70b": (values_files("gpu", "70b"), 2),
    "gpu-production": (values_files("gpu", "production"), 2),  # until the autoscalers act
    "everything": (values_files("cpu", "production") + EVERYTHING_ELSE, 2),
}


def pod_labels(component, release="kvrelay"):
    names = {"name": "kvrelay", "instance": release, "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in names.items()}


def worker(objects, role):
    kind = "StatefulSet" if role == "decode" else "Deployment"
    return objects[kind, f"kvrelay-{role}"]["spec"]["template"]["spec"]


def test_the_cache_on_disk_and_kv_events_are_off_until_they_are_asked_for():
    def flags(objects, role):
        arguments = worker(objects, role)["containers"][0]["args"]
        return [each for each in arguments if each.startswith(("--cache-", "--kv-events"))]

    assert flags(render(), "decode") == []
    objects = render(*EVERYTHING_ELSE, "--set=tls.secret=tls,decode.flags.served-model-name=small")
    on_disk = ["--cache-dir=/var/cache/kvrelay-prefixes", "--cache-size=10Gi"]
    events = ["--kv-events=tcp://picker:5557", "--kv-events-topic=kv@$(POD_IP):8100@small"]
    assert flags(objects, "prefill") == on_disk
    assert flags(objects, "decode") == events + on_disk


def test_a_70b_worker_has_a_gpu_for_each_rank():
    for role in ROLES:
        (container,) = worker(render(*values_files("gpu", "70b")), role)["containers"]
        assert "--tensor-parallel=4" in container["args"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 4


def test_every_values_file_is_installed_here():
    used = {flag for flags, _ in INSTALLS.values() for flag in flags}
    assert {f"--values={file}" for file in DEPLOY.glob("helm/*.yaml")} <= used


@pytest.mark.parametrize("install", INSTALLS)
def test_a_restricted_namespace_admits_the_pods_of_an_install_and_an_upgrade(namespace, install):
    flags, num_workers = INSTALLS[install]

    def pods(tag=""):
        containers = [pod["spec"]["containers"][0] for pod in namespace.list("pods")]
        return [c["name"] for c in containers if c["image"].endswith(tag)]

    run_tool("helm", "lint", "--strict", CHART, *flags)
    namespace.helm("install", *flags)
    wait_for("the workers", lambda: pods().count("prefill") + pods().count("decode") == num_workers)

    namespace.helm("upgrade", *flags, "--set=image.tag=next,loadTest.enabled=true")
    wait_for("new pods", lambda: {"prefill", "load"} <= set(pods(":next")))
    test_pod = render(*flags, f"--namespace={namespace.name}")["Pod", "kvrelay-test"]
    namespace.call("POST", "pods", test_pod)
    namespace.helm("rollback")
    assert "FailedCreate" not in [event["reason"] for event in namespace.list("events")]


def test_that_namespace_refuses_a_pod_that_could_be_root(namespace):
    pod = render(f"--namespace={namespace.name}")["Pod", "kvrelay-test"]
    del pod["spec"]["securityContext"]["runAsNonRoot"]
    with pytest.raises(urllib.error.HTTPError) as refusal:
        namespace.call("POST", "pods", pod)
    assert "violates PodSecurity" in json.load(refusal.value)["message"]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("prefil.replicas=2", "prefil"),
        ("decode.replicas=two", "replicas"),
        ("model.id=", "model[./]id"),
        ("flags.listen=:1", "listen"),
        ("decode.flags.drain-timeout=600", "drain-timeout"),
        ("decode.autoscaling.target=70", "target"),
        ("lifecycle.drainDelay=60", "drainTimeout"),
        ("flags.allow-anonymous=true", "allow-anonymous"),
        ("auth.allowAnonymous=true,auth.secret=mine", "only one"),
        ("tls.mutual=true", "secret"),
        ("monitoring.alerts=true", "podMonitor"),
        ("gateway.enabled=true", "endpointPicker"),
    ],
)
def test_bad_values_are_refused_by_name(setting, complaint):
    with pytest.raises(AssertionError) as refusal:
        render(f"--set={setting}")
    assert re.search(complaint, str(refusal.value).partition("Error:")[2])


def test_a_roles_flags_override_the_common_ones(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("""
      flags: {weights: int8, gateway-metrics: true, stall-timeout: 0.5}
      decode: {flags: {weights: int4, gateway-metrics: false, max-context: 1000000}}
    """)
    objects = render(f"--values={values}")
    prefill, decode = (set(worker(objects, r)["containers"][0]["args"]) for r in ROLES)
    assert {"--weights=int8", "--gateway-metrics", "--stall-timeout=0.5"} <= prefill
    assert {"--weights=int4", "--max-context=1000000", "--stall-timeout=0.5"} <= decode
    assert not {"--weights=int8", "--gateway-metrics"} & decode


def test_a_release_without_prefill_workers_or_a_route_gets_no_alert_or_route_for_them():
    alone = "--set=prefill.replicas=0,monitoring.alerts=true,monitoring.podMonitor=true"
    objects = render(alone, "--set=gateway.enabled=true,gateway.endpointPicker.name=picker")
    assert 'state=\\"up\\"}) < 0' in json.dumps(objects["PrometheusRule", "kvrelay"])
    assert ("InferencePool", "kvrelay") in objects
    assert ("HTTPRoute", "kvrelay") not in objects


GATEWAY = "--set=gateway.enabled=true,gateway.parentRefs[0].name=a,gateway.endpointPicker.name=b"


@pytest.mark.parametrize("provider", ["", "other"])
def test_gkes_gateway_gets_policies_in_place_of_the_timeout_that_it_rejects(namespace, provider):
    namespace.helm("install", GATEWAY, f"--set=gateway.provider={provider}")
    kinds = "httproute,healthcheckpolicy,gcpbackendpolicy"
    items = json.loads(namespace.kubectl("get", kinds, "--output=json"))["items"]
    specs = {item["kind"]: item["spec"] for item in items}
    [rule] = specs.pop("HTTPRoute")["rules"]
    if provider == "other":
        assert (rule["timeouts"], specs) == ({"request": "0s"}, {})
        return
    assert "timeouts" not in rule
    assert all(
        spec["targetRef"].items() <= rule["backendRefs"][0].items() for spec in specs.values()
    )
    check = specs["HealthCheckPolicy"]["default"]["config"]["httpHealthCheck"]
    assert (check["requestPath"], check["port"]) == ("/health", 8100)
    assert specs["GCPBackendPolicy"]["default"]["timeoutSec"] >= 3600


def test_a_cluster_without_gkes_policies_gets_none():
    assert ("HealthCheckPolicy", "kvrelay") not in render(GATEWAY)


def test_applying_a_second_rendering_does_not_replace_the_keys(namespace):
    def apply():
        secret = render(f"--namespace={namespace.name}")["Secret", "kvrelay-auth"]
        namespace.kubectl("apply", "-f-", stdin=json.dumps(secret))

    apply()
    keys = namespace.secret("kvrelay-auth")
    with pytest.raises(AssertionError, match="immutable"):
        apply()
    assert namespace.secret("kvrelay-auth") == keys
    assert render("--set=auth.secret=mine") == render("--set=auth.secret=mine")


def test_an_upgrade_and_a_reinstall_keep_a_key_that_was_added_to_the_charts_secret(namespace):
    namespace.helm("install")
    keys = namespace.secret("kvrelay-auth")
    keys["api-keys"] += "another-key-of-enough-length team-b\n"
    namespace.call("PATCH", "secrets/kvrelay-auth", {"stringData": keys})
    namespace.helm("upgrade", "--set=image.tag=next")
    assert namespace.secret("kvrelay-auth") == keys
    namespace.helm("uninstall")
    namespace.helm("install")
    assert namespace.secret("kvrelay-auth") == keys


@pytest.mark.parametrize("kept", ["auth.allowAnonymous=true", "decode.state.enabled=false"])
def test_an_upgrade_that_would_lose_the_sessions_in_memory_is_refused(namespace, kept):
    as_before = "decode.state.enabled=false,auth.allowAnonymous=true"
    namespace.helm("install", f"--set={as_before}")
    with pytest.raises(AssertionError, match=f"would lose them.*{as_before}"):
        namespace.helm("upgrade", f"--set={kept}")
    namespace.helm("upgrade", f"--set={as_before}")
    namespace.kubectl("delete", "deployment", "kvrelay-decode")
    namespace.helm("upgrade", f"--set={kept}")


def test_gpu_workers_have_a_device_and_shared_memory():
    objects = render(*values_files("gpu"))
    for pod in (worker(objects, role) for role in ROLES):
        [container] = pod["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
        assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod[
            "volumes"
        ]


def test_the_autoscalers_own_the_replicas_of_workloads_that_exist():
    objects = render(*values_files("cpu", "production"))
    for role in ROLES:
        target = objects["HorizontalPodAutoscaler", f"kvrelay-{role}"]["spec"]["scaleTargetRef"]
        assert "replicas" not in objects[target["kind"], target["name"]]["spec"]


def test_only_this_releases_decode_workers_may_reach_the_prefill_port():
    objects = render("--set=networkPolicy.clients[0].podSelector.matchLabels.app=chat")

    def allows(source, role, port):
        policy = objects["NetworkPolicy", f"kvrelay-{role}"]["spec"]
        assert selects(policy["podSelector"]["matchLabels"], pod_labels(role))
        anyone = [{"podSelector": {"matchLabels": {}}}]
        return any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and selects(peer["podSelector"]["matchLabels"], source)
            for rule in policy["ingress"]
            for peer in rule.get("from", anyone)
        )

    sources = {name: pod_labels(name) for name in ("prefill", "decode", "load", "test")}
    sources |= {"client": {"app": "chat"}, "stranger": pod_labels("decode", release="other")}

    def who_reaches(role, port):
        return {name for name, labels in sources.items() if allows(labels, role, port)}

    assert who_reaches("prefill", 7101) == {"decode"}
    assert who_reaches("decode", 7100) == who_reaches("decode", 8100) == set(sources) - {"stranger"}
    assert who_reaches("prefill", 9100) == who_reaches("decode", 9100) == set(sources)
