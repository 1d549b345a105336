"""kvrelay-load, against a server with known delays and against real workers.

A delay can only grow on a busy machine, so lower bounds are close and upper ones loose.
"""

import csv
import itertools
import json
import signal
import statistics
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from harness.known_server import KnownServer
from harness.load import SHORT, load_command, load_series, measure, run_load
from harness.paths import BIN
from harness.processes import Process, eventually, output_of
from harness.proxies import ByteProxy
from harness.workers import started


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_the_statistics_are_those_of_known_delays(route):
    with KnownServer(first_token_s=0.3, gap_s=0.05, stall_s=0.2).running() as server:
        limits = "met=2000:500,first=250:500,pace=2000:60"
        result = measure(
            "--target",
            server.url,
            "--requests",
            20,
            "--rate",
            20,
            "--limits",
            limits,
            *SHORT,
            *route,
        )
    summary = result["summary"]
    assert 300 <= summary["first_token_ms"]["p50"] < 380
    assert 700 <= summary["total_ms"]["p50"] < 800
    assert summary["per_token_ms"]["p50"] == pytest.approx(100, abs=15)
    assert summary["gap_ms"]["p50"] == pytest.approx(50, abs=15)
    assert summary["gap_ms"]["p90"] == pytest.approx(250, abs=40)
    assert summary["attainment"] == {"met": 1, "first": 0, "pace": 0}
    assert [summary[f"{kind}_tokens"] for kind in ["prompt", "output", "cached"]] == [200, 100, 80]

    requests = result["requests"]
    seconds = max(each["start_s"] + each["total_ms"] / 1000 for each in requests)
    assert summary["output_tokens_per_s"] == pytest.approx(100 / seconds)
    gaps = [gap for each in requests for gap in each["gaps_ms"]]
    assert len(gaps) == 80
    assert list(summary["gap_ms"].values()) == pytest.approx(
        [np.mean(gaps), *np.percentile(gaps, [50, 90, 95, 99, 100])]
    )


def test_an_open_loop_counts_the_queue_that_a_closed_one_hides():
    with KnownServer(first_token_s=0.1, slots=1).running() as server:
        flags = ["--target", server.url, "--requests", 10, *SHORT]
        opened, closed = (
            measure(*flags, "--rate", 100, "--arrivals", "constant"),
            measure(*flags, "--concurrency", 1),
        )
    assert [each["start_s"] for each in opened["requests"]] == pytest.approx(np.arange(10) / 100)
    assert opened["summary"]["first_token_ms"]["max"] >= 910
    assert closed["summary"]["first_token_ms"]["p50"] < 200
    assert closed["summary"]["max_open"] == 1


def test_its_own_lag_is_reported_and_counted():
    with KnownServer().running() as server:
        flags = [
            "--target",
            server.url,
            "--requests",
            30,
            "--rate",
            20,
            "--arrivals",
            "constant",
            *SHORT,
        ]
        with Process(*load_command(*flags, "--json", "-")) as process:
            eventually(lambda: server.bodies)
            process.send(signal.SIGSTOP)
            time.sleep(0.6)
            process.send(signal.SIGCONT)
            process.wait()
    summary = json.loads(process.stdout)["series"][0]["runs"][0]["summary"]
    assert summary["first_token_ms"]["max"] >= summary["lag_ms"]["max"] > 500
    assert "did not keep up" in process.stderr


def test_arrivals_have_their_shape_and_their_rate():
    def variation(arrivals):
        flags = ["--requests", 1000, "--rate", 2000, "--arrivals", arrivals]
        gaps = np.diff(
            [
                each["start_s"]
                for each in measure("--target", server.url, *flags, *SHORT)["requests"]
            ]
        )
        assert gaps.mean() == pytest.approx(1 / 2000)
        return gaps.std() / gaps.mean()

    with KnownServer().running() as server:
        assert variation("poisson") == pytest.approx(1, abs=0.1)
        assert variation("bursty") == pytest.approx(7**0.5, abs=0.4)


def test_failures_are_told_apart_and_count_against_the_limits():
    with KnownServer(faults=["busy", "error", "cut", "hang"]).running() as server:
        flags = ["--target", server.url, "--requests", 8, "--concurrency", 1, "--timeout", 1]
        summary = measure(*flags, *SHORT, exit_code=1)["summary"]
    assert summary["errors"] == {"http 429": 1, "error event": 1, "broken stream": 1, "timeout": 1}
    assert list(summary["attainment"].values()) == [0.5]
    assert "no server answers" in run_load("--target", server.url).stderr


def test_one_process_holds_a_thousand_streams_over_http():
    with KnownServer(gathers=1000, gap_s=0.05).running() as server:
        summary = measure(
            "--target", server.url, "--requests", 1000, "--concurrency", 1000, *SHORT
        )["summary"]
    assert (summary["succeeded"], summary["output_tokens"]) == (1000, 5000)


@pytest.mark.parametrize("way", ["grpc", "url"])
def test_a_worker_and_kvrelay_load_hold_a_thousand_streams(way):
    with started("decode", "--max-batch", "1024") as worker:
        flags = ["--requests", 1000, "--concurrency", 1000, *SHORT, "--output-tokens", 40]
        summary = measure("--target", getattr(worker, way), *flags)["summary"]
    assert (summary["max_open"] > 900, summary["output_tokens"]) == (True, 40_000)


def test_a_sweep_finds_the_rate_that_the_server_can_take():
    # It serves 20 a second. Request i of 40 is (50 - 1000 / rate) * i ms late, and four may miss.
    with KnownServer(first_token_s=0.05, slots=1).running() as server:
        flags = [
            "sweep",
            "--target",
            server.url,
            "--requests",
            40,
            "--arrivals",
            "constant",
            *SHORT,
        ]
        found = load_series(*flags, "--rate", 32, "--limits", "a=400:50")
        listed = load_series(*flags, "--rates", "90,80", "--limits", "always=9000:50,never=1:1")
    assert listed["goodput"] == {"always": 90, "never": 0}
    assert 25 / 1.1 * 0.75 <= found["goodput"]["a"] <= 25
    rates = [each["rate"] for each in found["runs"]]
    assert rates[rates.index(found["goodput"]["a"]) + 1] <= 1.1 * found["goodput"]["a"]
    prompts = [body["prompt"] for body in server.bodies]
    assert len(set(prompts)) == len(prompts)


def test_a_sweep_of_own_prompts_repeats_none_and_warns_of_runs_too_short(tmp_path):
    (tmp_path / "p").write_text('"a"\n{"messages": [{"role": "user", "content": "b"}]}')
    with KnownServer().running() as server:
        flags = ["--prompts", tmp_path / "p", "--rates", "50,60", "--warm-up", 0]
        assert "Raise --requests" in run_load("sweep", "--target", server.url, *flags).stdout
    texts = {body.get("prompt") or body["messages"][0]["content"] for body in server.bodies}
    assert sorted(text[-1] for text in texts) == ["a", "a", "b", "b"]


def test_an_end_token_without_text_is_timed_over_either_protocol(served):
    for target in [served.grpc, served.url]:
        flags = ["--chat", "--respect-eos", "--requests", 3, "--concurrency", 1, "--seed", 9]
        for each in measure("--target", target, *flags, *SHORT, "--output-tokens", 900)["requests"]:
            assert len(each["gaps_ms"]) + 1 == each["output_tokens"] < 900


def test_overload_is_a_429_that_the_worker_counts():
    with started("decode", "--max-requests", "2") as worker:
        flags = ["--requests", 20, "--concurrency", 20, *SHORT, "--output-tokens", 1000]
        errors = measure("--target", worker.url, *flags, exit_code=1)["summary"]["errors"]
        assert list(errors) == ["http 429"]
        assert worker.metric("requests_refused_total") == errors["http 429"]


def test_a_mooncake_trace_keeps_its_prefixes_when_it_is_scaled(tmp_path):
    rows = [(0, 1100, [1, 2, 3]), (1000, 1200, [1, 2, 4]), (3000, 600, [1, 5])]
    lines = [
        {"timestamp": t, "input_length": n, "output_length": 20, "hash_ids": h} for t, n, h in rows
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with KnownServer().running() as server:
        result = measure(
            "--target",
            server.url,
            "--trace",
            trace,
            "--time-scale",
            0.1,
            "--length-scale",
            0.125,
            "--warm-up",
            0,
        )
    assert [each["start_s"] for each in result["requests"]] == pytest.approx([0, 0.1, 0.3])
    first, second, third = (body["prompt"].split() for body in server.bodies)
    assert [len(first), len(second), len(third), server.bodies[0]["max_tokens"]] == [
        138,
        150,
        75,
        3,
    ]
    assert first[:128] == second[:128] and first[128:138] != second[128:138]
    assert first[:64] == third[:64] and first[64:75] != third[64:75]


def test_workloads_are_seeded_and_have_their_shapes():
    def bodies(workload, *flags):
        with KnownServer().running() as server:
            measure("--target", server.url, "--workload", workload, "--warm-up", 0, *flags)
        return server.bodies

    one_by_one = ["--concurrency", 1, "--requests", 200, "--output-tokens", 2]
    chat = bodies("chat", *one_by_one)
    assert chat == bodies("chat", *one_by_one) != bodies("chat", *one_by_one, "--seed", 1)
    assert len({tuple(body["prompt"].split()[:64]) for body in chat}) == 1
    for workload, mean in [("chat", 256), ("documents", 2048), ("mixed", 320)]:
        lengths = [len(body["prompt"].split()) for body in bodies(workload, *one_by_one)]
        assert statistics.mean(lengths) == pytest.approx(mean, rel=0.15)
    turns = bodies("multi-turn", "--requests", 3, "--output-tokens", 2, "--spread", 0)
    assert all(b["prompt"].startswith(a["prompt"] + " w w") for a, b in itertools.pairwise(turns))


def test_verify_holds_answers_to_a_reference_over_either_protocol(served, tmp_path):
    flags = [
        "--workload",
        "forks",
        "--requests",
        6,
        "--prompt-tokens",
        30,
        "--output-tokens",
        9,
        "--seed",
        5,
    ]
    with started("decode") as alone:
        assert (
            run_load(
                "--target", alone.grpc, *flags, "--concurrency", 1, "--json", tmp_path / "r"
            ).returncode
            == 0
        )
    flags += ["--rate", 50, "--verify", tmp_path / "r"]
    cold, warm = (
        measure("--target", target, *flags)["summary"] for target in [served.grpc, served.url]
    )
    assert (cold["cached_tokens"], cold["remote_tokens"]) == (0, cold["prompt_tokens"] - 6)
    assert warm["cached_tokens"] > 0 < warm["kv_bytes"] < cold["kv_bytes"]
    assert min(cold["prefill_ms"]["p50"], warm["prefill_ms"]["p50"]) > 0

    reference = json.loads((tmp_path / "r").read_text())
    reference["series"][0]["runs"][0]["requests"][2]["answers"][3] += "!"
    (tmp_path / "r").write_text(json.dumps(reference))
    assert measure("--target", served.grpc, *flags, exit_code=1)["summary"]["errors"] == {
        "wrong answer": 1
    }
    assert "same workload" in run_load("--target", served.grpc, *flags, "--seed", 6).stderr


def test_a_second_run_finds_nothing_in_the_cache_unless_it_verifies_the_first(served, tmp_path):
    def cached_tokens(report, *flags):
        words = ["--target", served.grpc, "--concurrency", 1, "--requests", 1, *SHORT]
        words += ["--prompt-tokens", 60, "--json", report, *flags]
        output_of(BIN / "kvrelay-load", *words)
        return json.loads(report.read_text())["series"][0]["runs"][0]["summary"]["cached_tokens"]

    assert cached_tokens(tmp_path / "first") == cached_tokens(tmp_path / "second") == 0
    assert cached_tokens(tmp_path / "third", "--verify", tmp_path / "first") > 0


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_reports_compare_runs_and_keep_users_text_as_text(tmp_path):
    nasty = '=1+1,"<script>alert(1)</script>\n'
    lines = [
        {"id": nasty, "prompt": "a", "max_tokens": 1},
        "b",
        {"messages": [{"role": "user", "content": "c"}]},
    ]
    (tmp_path / "p").write_text("\n".join(map(json.dumps, lines)))
    with KnownServer(word=nasty, faults=[None, "busy"]).running() as server:
        for name in "ab":
            flags = [
                "--prompts",
                tmp_path / "p",
                "--concurrency",
                1,
                "--warm-up",
                0,
                "--output-tokens",
                2,
            ]
            run_load(
                "--target", server.url, *flags, "--label", nasty + name, "--json", tmp_path / name
            )
    assert [body.get("prompt") for body in server.bodies[:3]] == ["a", "b", None]
    outputs = [word for kind in ["html", "csv", "svg"] for word in [f"--{kind}", tmp_path / kind]]
    result = run_load("compare", tmp_path / "a", tmp_path / "b", "--limits", "9000:9000", *outputs)
    assert ["2", "of", "3", "3", "of", "3"] in [
        line.split()[1:] for line in result.stdout.splitlines()
    ]

    page = Page((tmp_path / "html").read_text())
    assert {"svg", "polyline", "table"} <= page.tags
    assert not {"script", "b"} & page.tags
    assert nasty + "a" in page.text and "<b>later" in page.text
    ElementTree.parse(tmp_path / "svg")
    with (tmp_path / "csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    assert rows[0]["name"] == rows[0]["answer"] == "'" + nasty


def test_an_interrupted_run_reports_what_had_ended():
    with KnownServer(faults=[None, None, "hang"]).running() as server:
        flags = ["--target", server.url, "--concurrency", 1, *SHORT, "--json", "-"]
        with Process(*load_command(*flags)) as process:
            eventually(lambda: len(server.bodies) >= 3)
            process.send(signal.SIGINT)
            process.wait()
    assert (process.returncode, "interrupted" in process.stderr) == (1, True)
    assert json.loads(process.stdout)["series"][0]["runs"][0]["summary"]["succeeded"] == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rate", "0"], "--rate"),
        (["--rate", "1", "--concurrency", "2"], "--concurrency takes no"),
        (["--limits", "500"], "FIRST_TOKEN_MS"),
        (["--trace", "/nowhere"], "/nowhere"),
        (["--html", "/nowhere/report.html"], "cannot write"),
        (["compare", __file__], "is not what --json writes"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(flags, cause):
    with KnownServer().running() as server:
        result = run_load(*flags, *([] if "compare" in flags else ["--target", server.url]))
    assert (result.returncode > 0, cause in result.stderr, server.bodies) == (True, True, [])


def test_an_answer_with_damaged_headers_does_not_end_the_run(fleet):
    link = fleet.enter_context(ByteProxy(fleet.decode()))
    link.spoil_headers(1)  # the first connection only asks for the model's info
    result = run_load(
        "--target", link.grpc, "--requests", 3, "--concurrency", 1, *SHORT, "--json", "-"
    )
    assert link.has_struck.is_set()
    assert len(json.loads(result.stdout)["series"][0]["runs"][0]["requests"]) == 3
