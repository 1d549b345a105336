"""Short ways to use the Responses API of a worker."""

import json
import re

import openai

from harness.calls import http
from harness.processes import TIMEOUT_SECONDS

SHORT = {"model": "", "temperature": 0, "max_output_tokens": 6}


def responses_of(worker, key="none"):
    """The openai package's `responses`, which checks every reply against the package's types."""
    return openai.OpenAI(
        base_url=f"{worker.url}/v1",
        api_key=key,
        max_retries=0,
        timeout=TIMEOUT_SECONDS,
        _strict_response_validation=True,
    ).responses


def events_of(worker, body):
    """The id, which may be empty, and the parsed data of each event of a stream."""
    status, text = http(worker.url + "/v1/responses", {**body, "stream": True})
    assert status == 200, text
    events = re.findall(r"(?:id: (.*)\n)?event: (.*)\ndata: (.*)\n\n", text)
    assert all(json.loads(data)["type"] == name for _, name, data in events)
    return [(id, json.loads(data)) for id, _, data in events]
