"""A real Kubernetes control plane on loopback: etcd, the API server and the controllers."""

import base64
import contextlib
import json
import os
import secrets
import ssl
import urllib.request

from support import CHART, fetch, free_port, need, run_tool, wait_for

from harness.processes import Process

CONTROLLERS = "deployment,replicaset,statefulset,job,disruption,serviceaccount,garbagecollector"
CUSTOM_KINDS = [
    ("monitoring.coreos.com", "PodMonitor"),
    ("monitoring.coreos.com", "PrometheusRule"),
    ("gateway.networking.k8s.io", "HTTPRoute"),
    ("inference.networking.k8s.io", "InferencePool"),
    ("networking.gke.io", "HealthCheckPolicy"),
    ("networking.gke.io", "GCPBackendPolicy"),
]


def definition(group, kind):
    """A CustomResourceDefinition that accepts any fields."""
    plural = f"{kind.lower()}s".replace("policys", "policies")
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = secrets.token_hex()
        self.certificate = folder / "apiserver.crt"
        self.config = folder / "kubeconfig"
        server = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))
        self.environment = {"KUBECONFIG": self.config, "HOME": folder}

    def call(self, method, path, body=None):
        media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": media_type}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        return fetch(request, tls=ssl.create_default_context(cafile=self.certificate))

    def kubectl(self, *arguments, **options):
        return run_tool("kubectl", *arguments, env=self.environment, **options)

    def define_custom_kinds(self):
        """$KVRELAY_TEST_CRDS may name a folder with the real definitions, which check fields."""
        if folder := os.environ.get("KVRELAY_TEST_CRDS"):
            self.kubectl("create", "-f", folder)
        else:
            text = "".join(json.dumps(definition(*kind)) for kind in CUSTOM_KINDS)
            self.kubectl("create", "-f-", stdin=text)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")


class Namespace:
    """A new one, whose pods must meet the `restricted` level, for a release named "kvrelay"."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(3)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        wait_for("the service account", lambda: self.call("GET", "serviceaccounts/default"))

    def call(self, method, path, body=None):
        return json.loads(self.cluster.call(method, f"/api/v1/namespaces/{self.name}/{path}", body))

    def list(self, resource):
        return self.call("GET", resource)["items"]

    def add_secret(self, name, files):
        self.call("POST", "secrets", {"metadata": {"name": name}, "stringData": files})

    def secret(self, name):
        data = self.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, **options)

    def helm(self, verb, *flags):
        chart = [CHART] if verb in ("install", "upgrade") else []
        command = ["helm", verb, "kvrelay", *chart, f"--namespace={self.name}", *flags]
        return run_tool(*command, env=self.cluster.environment)


@contextlib.contextmanager
def control_plane(folder):
    need("etcd", "helm", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    cluster = Cluster(folder)
    tokens, key = folder / "tokens.csv", folder / "accounts.key"
    tokens.write_text(f"{cluster.token},admin,admin,system:masters\n")
    run_tool("openssl", "genrsa", "-out", key)
    store = f"http://127.0.0.1:{free_port()}"

    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            stack.enter_context(Process(program, *flags))

        start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={cluster.port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_for("the API server", lambda: cluster.call("GET", "/readyz"))
        cluster.define_custom_kinds()
        start(
            "kube-controller-manager",
            f"--kubeconfig={cluster.config}",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield cluster
