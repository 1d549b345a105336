"""A proxy keeps its connections for far longer than a stalled client is given."""

import http.client
import time

from harness.workers import started


def test_a_connection_serves_again_after_more_than_two_idle_minutes():
    with started("decode") as worker:
        connection = http.client.HTTPConnection(worker.url.removeprefix("http://"), timeout=30)
        for seconds in (0, 125):
            time.sleep(seconds)
            connection.request("GET", "/v1/models")
            answer = connection.getresponse()
            assert (answer.status, b"tiny" in answer.read()) == (200, True)
        connection.close()
