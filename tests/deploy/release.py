"""The chart, installed with models/tiny and running on a stand-in node."""

import json
import re

import hub
from support import fetch, run_tool, wait_for

from harness.paths import BIN

# Small and quick. DNS has no TTL here.
FOR_A_TEST = [
    f"--set=model.id={hub.MODEL},model.tokenSecret=hub",
    "--set=flags.threads=1,flags.kv-memory=32MiB,decode.flags.resolve-period=1",
    "--set=lifecycle.minReady=2,lifecycle.drainDelay=2,lifecycle.drainTimeout=15",
]


class Release:
    def __init__(self, node, hub_url):
        self.node, self.namespace = node, node.namespace
        self._flags = [*FOR_A_TEST, f"--set=model.endpoint={hub_url}"]
        self.namespace.add_secret("hub", {"token": hub.TOKEN})

    def install(self, *flags):
        self.namespace.helm("install", "--wait", "--timeout=90s", *self._flags, *flags)
        self.settle()

    def upgrade(self, *flags):
        """Returns at once."""
        self.namespace.helm("upgrade", "--reuse-values", *flags)

    def settle(self):
        """Waits until each workload has its replicas, ready and up to date, and no other pod."""

        def is_settled(workload):
            status, role = workload["status"], workload["metadata"]["name"].rpartition("-")[2]
            counts = {status.get(f"{kind}Replicas", 0) for kind in ("updated", "available")}
            is_seen = status.get("observedGeneration") == workload["metadata"]["generation"]
            return is_seen and counts | {len(self.node.pods(role))} == {
                workload["spec"]["replicas"]
            }

        def workloads():
            assert not self.node.faults
            path = f"/apis/apps/v1/namespaces/{self.namespace.name}"
            for kind in "deployments", "statefulsets":
                yield from json.loads(self.namespace.cluster.call("GET", f"{path}/{kind}"))["items"]

        wait_for("the rollout", lambda: all(map(is_settled, workloads())))

    @property
    def address(self):
        """That of the clients' Service."""
        return self.node.service_addresses["kvrelay"]

    @property
    def key(self):
        """The API key that the chart has made."""
        return self.namespace.secret("kvrelay-auth")["client-key"]

    def ask(self, *arguments, key=None):
        flags = [f"--target={self.address}:7100", "--api-key", self.key if key is None else key]
        return json.loads(run_tool(BIN / "kvrelay", *arguments, *flags, "--json"))


def metric(pod, name):
    text = fetch(f"http://{pod.address}:{pod.port('admin')}/metrics")
    return float(re.search(rf"^kvrelay_{name} (\S+)", text, re.MULTILINE)[1])
