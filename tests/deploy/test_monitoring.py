"""The alerts, the dashboard and the autoscalers, checked against what a real Prometheus scrapes."""

import json
import re
import shutil
import urllib.parse
from pathlib import Path

import yaml
from support import (
    DEPLOY,
    fetch,
    free_port,
    need,
    render,
    run_tool,
    selects,
    values_files,
    wait_for,
)

from harness.paths import BIN
from harness.processes import Process

MONITORED = values_files("production")


def write_rules(objects, folder):
    rules = objects["PrometheusRule", "kvrelay"]["spec"]
    (folder / "rules.yaml").write_text(yaml.dump(rules))
    return [rule["expr"] for group in rules["groups"] for rule in group["rules"]]


def scrape_job(monitor, pods):
    """With the labels that the Prometheus Operator gives a PodMonitor's targets."""
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    namespace = monitor["metadata"]["namespace"]
    targets = [
        {
            "targets": [f"{pod.address}:{pod.port(endpoint['port'])}"],
            "labels": {"namespace": namespace, "pod": pod.name, "container": pod.main["name"]},
        }
        for pod in pods
        if selects(monitor["spec"]["selector"]["matchLabels"], pod.labels)
    ]
    name = f"{namespace}/{monitor['metadata']['name']}"
    return {"job_name": name, "metrics_path": endpoint["path"], "static_configs": targets}


def dashboard_queries(objects, job):
    dashboard = json.loads(objects["ConfigMap", "kvrelay-dashboard"]["data"]["kvrelay.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += re.findall(r"label_values\((\w+), job\)", json.dumps(dashboard["templating"]))
    return [query.replace("$job", job).replace("$__rate_interval", "1m") for query in queries]


def autoscaler_query(objects, pod):
    """What prometheus-adapter would ask when the autoscaler of the pod's role asks it."""
    [metric] = objects["HorizontalPodAutoscaler", f"kvrelay-{pod.main['name']}"]["spec"]["metrics"]
    rules = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    [rule] = [rule for rule in rules if rule["name"]["as"] == metric["pods"]["metric"]["name"]]
    series = rule["seriesQuery"].partition("{")[0]
    fields = {"Series": series, "LabelMatchers": f'pod="{pod.name}"', "GroupBy": "pod"}
    return re.sub(r"<<\.(\w+)>>", lambda match: fields[match[1]], rule["metricsQuery"])


def test_promtool_passes_the_rules_and_each_fires_when_it_should(tmp_path):
    need("promtool")
    write_rules(render(*MONITORED), tmp_path)
    run_tool("promtool", "check", "rules", "--lint=all", "--lint-fatal", tmp_path / "rules.yaml")
    run_tool(
        "promtool",
        "test",
        "rules",
        shutil.copy(Path(__file__).parent / "alerts_test.yaml", tmp_path),
    )


def test_every_query_finds_its_series_in_a_scrape_of_the_pods(release, tmp_path):
    need("prometheus")
    release.install()
    objects = render(*MONITORED)
    alerts = write_rules(objects, tmp_path)
    job = scrape_job(objects["PodMonitor", "kvrelay"], release.node.pods())
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [job],
        "rule_files": ["rules.yaml"],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"]

    def values(query):
        reply = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        return [float(series["value"][1]) for series in json.loads(reply)["data"]["result"]]

    with Process("prometheus", *flags, f"--web.listen-address={address}"):
        wait_for("a scrape of both workers", lambda: values("up") == [1, 1])
        load = ["--concurrency=24", "--requests=200", "--prompt-tokens=400", "--spread=0"]
        run_tool(
            BIN / "kvrelay-load",
            f"--target={release.address}:7100",
            f"--api-key={release.key}",
            *load,
        )

        panels = dashboard_queries(objects, job["job_name"])
        selectors = set(re.findall(r"\w+\{.*?\}", " ".join(alerts + panels)))
        assert len(selectors) > 20
        assert [query for query in [*selectors, *panels] if not values(query)] == []

        [prefill], [decode] = release.node.pods("prefill"), release.node.pods("decode")
        [queued_tokens] = values(autoscaler_query(objects, prefill))
        [kv_usage] = values(autoscaler_query(objects, decode))
        assert queued_tokens > 0
        assert 0 < kv_usage <= 1
