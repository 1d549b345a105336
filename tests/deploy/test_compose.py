"""The compose file's services as processes, as Compose itself reads them."""

import json
import random

import hub as hub_module
import pytest
from container import Container, Names, need_sandbox
from support import DEPLOY, need, run_tool, wait_for

from harness.paths import BIN


def test_the_services_pull_a_model_and_serve_it_as_a_pair_to_the_holder_of_their_key(hub, tmp_path):
    need("docker-compose")
    need_sandbox()
    variables = {"MODEL": hub_module.MODEL, "HF_TOKEN": hub_module.TOKEN, "HF_ENDPOINT": hub}
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    services = json.loads(run_tool(*command, env=variables))["services"]
    network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
    addresses = {name: f"{network}.{host}" for host, name in enumerate(services, 1)}
    names = Names(tmp_path)
    names.publish(addresses.items())

    def start(name, command=None):
        service = services[name]
        volumes = service["volumes"]
        mounts = [(tmp_path / v["source"], v["target"], v.get("read_only")) for v in volumes]
        for folder, *_ in mounts:
            folder.mkdir(exist_ok=True)
        return Container(
            [word.replace("$$", "$") for word in command or service["command"]],
            address=addresses[name],
            variables={
                "HOME": "/var/cache/kvrelay",
                **service.get("environment", {}),
            },  # the image's user's
            mounts=mounts,
            names=names,
        )

    assert start("pull").process.wait(60) == 0
    assert start("keys").process.wait(60) == 0
    key = (tmp_path / "keys/client-key").read_text()
    assert start("keys").process.wait(60) == 0  # as at every later `up`, which keeps the key
    workers = [start("prefill"), start("decode")]
    try:
        wait_for("the workers", lambda: all("ready" in w.process.stdout for w in workers))
        target = f"--target={addresses['decode']}:{services['decode']['ports'][0]['target']}"

        def remote_tokens():
            ids = ",".join(map(str, random.sample(range(10, 900), 100)))
            flags = [target, f"--api-key={key}", f"--token-ids={ids}", "--max-tokens=3", "--json"]
            return json.loads(run_tool(BIN / "kvrelay", "generate", *flags))["usage"][
                "remote_tokens"
            ]

        wait_for("a hand-off", remote_tokens, seconds=20)
        with pytest.raises(AssertionError, match="API key|api-key"):
            run_tool(BIN / "kvrelay", "session", "list", target)
        _, *check = services["decode"]["healthcheck"]["test"]
        check[-1] += f" {target}"
        assert start("decode", check).process.wait(60) == 0
    finally:
        statuses = [worker.stop(30) for worker in workers]
    assert statuses == [0, 0]
