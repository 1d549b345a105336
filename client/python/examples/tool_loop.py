"""An agent's loop. The session keeps the calls, so each turn sends only their results.

Usage: python tool_loop.py [HOST:PORT]
"""

import json
import sys
from typing import Any

import kvrelay

DEGREES = {"Oslo": 4, "Rome": 19}
CITY = {"type": "object", "properties": {"city": {"enum": list(DEGREES)}}, "required": ["city"]}
WEATHER = {
    "name": "temperature",
    "description": "The temperature of a city, in degrees Celsius.",
    "parameters": {**CITY, "additionalProperties": False},
    "strict": True,
}

with kvrelay.Client(*sys.argv[1:]) as client, client.create_session(ttl_seconds=3600) as session:
    messages: list[dict[str, Any]] = [{"role": "user", "content": "How warm is it in Rome?"}]
    # The first answer must be a call, and the last cannot be one.
    for tool_choice in ("required", "auto", "auto", "none"):
        reply = session.generate(
            messages,
            tools=[{"type": "function", "function": WEATHER}],
            tool_choice=tool_choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=300,
        )
        if reply.choices[0].finish_reason != "tool_calls":
            break
        messages = []
        for call in reply.tool_calls:
            degrees = DEGREES[json.loads(call.arguments)["city"]]
            print(f"{call.name}({call.arguments}) = {degrees}")
            messages.append(call.result(str(degrees)))
    print(reply.text, "(cut short)" if reply.choices[0].finish_reason == "length" else "")
