"""Tools whose calls even the tiny model finishes, and a chat that uses them."""

from harness.calls import user

CITIES = ["Oslo", "Rome"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
ONE_CALL = {"tools": TOOLS, "tool_choice": "weather", "temperature": 0, "max_tokens": 200}
QUESTION = user("How warm is it?")


def call(call_id, city):
    function = {"name": "weather", "arguments": f'{{"city": "{city}"}}'}
    return {"id": call_id, "type": "function", "function": function}


# Each text has a sign of its own, which no template writes.
HISTORY = [
    *user("# one #"),
    {
        "role": "assistant",
        "content": "$ two $",
        "reasoning": "% three %",
        "tool_calls": [call("first", "@Oslo@"), call("second", "~Rome~")],
    },
    {"role": "tool", "content": "& four &", "name": "weather", "tool_call_id": "first"},
    {"role": "tool", "content": "^ five ^", "tool_call_id": "second"},
    {"role": "assistant", "content": "* six *", "reasoning": "+ seven +"},
]
SIGNS = "#$%@~&^*+"
