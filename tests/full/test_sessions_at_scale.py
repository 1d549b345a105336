"""Sessions in numbers, and over links, that take too long for the quick tests."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

from harness.calls import command, ids
from harness.proxies import ByteProxy
from harness.workers import Fleet


def test_a_drain_moves_thousands_of_sessions_that_are_in_memory_only():
    with Fleet() as fleet, ThreadPoolExecutor(8) as pool:
        leaving, staying = fleet.peers(2)
        clients = [fleet.client(leaving), fleet.client(staying)] * 4900
        made = set(pool.map(lambda client: client.create_session().id, clients))
        assert leaving.stop(signal.SIGTERM) == 0, leaving.log()
        assert {info.id for info in clients[1].list_sessions().sessions} == made


def test_a_transfer_outlasts_a_link_whose_backlog_delays_its_pings(tmp_path):
    def lag(block):  # the words are in an export's manifest and in an import's reply
        if b"paged" in block or b"imported" in block:
            time.sleep(25)
        return block

    with Fleet() as fleet, ThreadPoolExecutor(4) as pool:
        worker = fleet.decode()
        session = fleet.client(worker).create_session("ada")
        session.append(ids(40))
        session.save(tmp_path / "f")
        link = fleet.enter_context(ByteProxy(worker))
        link.rewrite = lag
        client = fleet.client(link, retry_timeout=0)
        calls = [
            pool.submit(client.session(session.id).save, tmp_path / "g"),
            pool.submit(client.import_sessions, tmp_path / "f", ["imported"]),
        ]
        commands = [
            pool.submit(command, link.grpc, "session", "export", "ada", tmp_path / "h"),
            pool.submit(command, link.grpc, "session", "import", "imported too", tmp_path / "f"),
        ]
        for each in calls:
            each.result()
        assert [each.result().stderr for each in commands] == ["", ""]
