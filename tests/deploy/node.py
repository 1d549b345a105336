"""A stand-in for a node, which runs a namespace's pods from their specs.

It plays the scheduler, the kubelet, DNS and kube-proxy. Each pod and each Service has an address
on loopback. It enforces neither resource limits nor network policies.
"""

import contextlib
import random
import select
import socket
import socketserver
import threading
import time
from datetime import UTC, datetime
from urllib.error import HTTPError

from container import Container, Names
from support import fetch, selects

TICK_SECONDS = 0.25


class Probe:
    def __init__(self, spec, url):
        self.spec, self.url = spec, url
        self.due = time.monotonic() + spec.get("initialDelaySeconds", 0)
        self.failures = 0
        self.has_passed = False

    def poll(self):
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + self.spec["periodSeconds"]
        try:
            fetch(self.url, self.spec["timeoutSeconds"])
            self.failures, self.has_passed = 0, True
        except OSError:
            self.failures += 1

    @property
    def has_failed(self):
        return self.failures >= self.spec["failureThreshold"]


class Pod(threading.Thread):
    def __init__(self, node, manifest):
        super().__init__(name=manifest["metadata"]["name"])
        self.node, self.spec = node, manifest["spec"]
        self.labels = manifest["metadata"]["labels"]
        [self.main] = self.spec["containers"]
        self.address = next(node.addresses)
        self.folder = node.folder / f"{self.name}-{self.address}"
        self.folder.mkdir()
        self.deleted = threading.Event()
        self.is_ready = False
        self.container = None

    def port(self, name):
        return next(port["containerPort"] for port in self.main["ports"] if port["name"] == name)

    def run(self):
        try:
            self._call(
                "POST", "/binding", {"metadata": {"name": self.name}, "target": {"name": "a"}}
            )
            self._start(self.main)
            self._watch()
            self.deleted.wait()
            grace_seconds = (
                0 if self.node.is_closing else self.spec["terminationGracePeriodSeconds"]
            )
            if self.container.process.returncode is None:
                status = self.container.stop(grace_seconds)
                assert status == 0 or self.node.is_closing, f"SIGTERM ended in status {status}"
            with contextlib.suppress(HTTPError):  # a pod that has ended goes at once
                self._call("DELETE", "?gracePeriodSeconds=0")
        except Exception as error:
            log = self.container.process.stderr[-2000:] if self.container else ""
            self.node.faults.append(f"{self.name}: {error!r}\n{log}")
        finally:
            self.is_ready = False
            if self.container:
                self.container.stop(0)

    def _watch(self):
        """Until the pod is deleted, or has done its job."""
        probes = []
        if self.spec["restartPolicy"] == "Always":
            probes = [self._probe(kind) for kind in ("startup", "readiness", "liveness")]
        self._report("Running")
        while not self.deleted.wait(TICK_SECONDS):
            if (status := self.container.process.returncode) is not None:
                assert not probes, f"it exited with {status}"
                self._report("Failed" if status else "Succeeded")
                return
            if probes and self._is_ready(*probes) != self.is_ready:
                self.is_ready = not self.is_ready
                self._report("Running")
        self.is_ready = False

    def _is_ready(self, startup, readiness, liveness):
        for probe in (readiness, liveness) if startup.has_passed else (startup,):
            probe.poll()
        assert not startup.has_failed and not liveness.has_failed, "a probe would restart it"
        return readiness.has_passed and not readiness.has_failed

    def _probe(self, kind):
        spec = self.main[f"{kind}Probe"]
        get = spec["httpGet"]
        return Probe(spec, f"http://{self.address}:{self.port(get['port'])}{get['path']}")

    def _start(self, spec):
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        mounts = [
            (self._volume(volumes[mount["name"]]), mount["mountPath"], mount.get("readOnly"))
            for mount in spec.get("volumeMounts", [])
        ]
        self.container = Container(
            spec["command"] + spec.get("args", []),
            address=self.address,
            variables={variable["name"]: self._value(variable) for variable in spec.get("env", [])},
            mounts=mounts,
            names=self.node.names,
        )

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        return self.node.namespace.secret(source["name"])[source["key"]]

    def _volume(self, volume):
        claim = volume.get("persistentVolumeClaim")
        folder = self.node.folder / claim["claimName"] if claim else self.folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if source := volume.get("secret"):
            files = self.node.namespace.secret(source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in files]:
                (folder / item["path"]).write_text(files[item["key"]])
        return folder

    def _report(self, phase):
        now = datetime.now(UTC).isoformat()
        ready = {"type": "Ready", "status": str(self.is_ready), "lastTransitionTime": now}
        self._call("PATCH", "/status", {"status": {"phase": phase, "conditions": [ready]}})

    def _call(self, method, suffix, body=None):
        self.node.namespace.call(method, f"pods/{self.name}{suffix}", body)


class ServicePort(socketserver.ThreadingTCPServer):
    """Joins each connection to a ready pod, and keeps it there."""

    daemon_threads = True

    def __init__(self, node, service, address, port):
        super().__init__((address, port["port"]), None)
        self.node, self.service, self.target = node, service, port["targetPort"]
        threading.Thread(target=self.serve_forever).start()

    def finish_request(self, client, _):
        pod = random.choice(self.node.endpoints(self.service))
        address = pod.address, pod.port(self.target)
        with contextlib.suppress(OSError), socket.create_connection(address) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (server if source is client else client).sendall(data)


class Node(threading.Thread):
    """A context manager, which at its end raises what went wrong with any pod."""

    def __init__(self, namespace, folder):
        super().__init__()
        self.namespace, self.folder = namespace, folder
        self.names = Names(folder)
        network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.addresses = (f"{network}.{host}" for host in range(1, 255))
        self.service_addresses = {}
        self.faults = []
        self.is_closing = False
        self._pods = {}
        self._ports = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.is_closing = True
        self.join()
        for port in self._ports:
            port.shutdown()
            port.server_close()
        for pod in self._pods.values():
            pod.deleted.set()
            pod.join()
        assert not self.faults, "\n".join(self.faults)

    def pods(self, container=None):
        alive = [pod for pod in list(self._pods.values()) if pod.is_alive()]
        return [pod for pod in alive if container in (None, pod.main["name"])]

    def endpoints(self, service):
        selected = [pod for pod in self.pods() if selects(service["selector"], pod.labels)]
        return [pod for pod in selected if pod.is_ready or service.get("publishNotReadyAddresses")]

    def run(self):
        while not self.is_closing:
            self.names.publish(self._records())
            self._sync({pod["metadata"]["uid"]: pod for pod in self.namespace.list("pods")})
            time.sleep(TICK_SECONDS)

    def _sync(self, manifests):
        for uid in manifests.keys() - self._pods.keys():
            self._pods[uid] = Pod(self, manifests[uid])
            self._pods[uid].start()
        for uid, pod in self._pods.items():
            if uid not in manifests or "deletionTimestamp" in manifests[uid]["metadata"]:
                pod.deleted.set()

    def _records(self):
        for manifest in self.namespace.list("services"):
            name, service = manifest["metadata"]["name"], manifest["spec"]
            host = f"{name}.{self.namespace.name}.svc"
            if service["clusterIP"] == "None":
                yield from ((host, pod.address) for pod in self.endpoints(service))
                continue
            if name not in self.service_addresses:
                address = self.service_addresses[name] = next(self.addresses)
                self._ports += [ServicePort(self, service, address, p) for p in service["ports"]]
            yield host, self.service_addresses[name]
