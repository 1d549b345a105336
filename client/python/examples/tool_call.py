"""Multiplies for the model: when it writes "[a*b=", the product is injected and it goes on.

Usage: python tool_call.py [HOST:PORT]

It needs a model that follows examples, such as SmolLM2-135M-Instruct. models/tiny does not.
"""

import sys

import kvrelay

PROMPT = """\
Q: What do 12 boxes of 34 eggs hold?
A: They hold [12*34=408] 408 eggs.
Q: What do 56 bags of 78 nails hold?
A: They hold [56*78=4368] 4368 nails.
Q: What do 317 crates of 249 pears hold?
A:"""

with kvrelay.Client(*sys.argv[1:]) as client:
    with client.interact(PROMPT, temperature=0, max_tokens=40, stop="\nQ:") as answer:
        while call := answer.until(r"\[(\d+)\*(\d+)="):
            answer.inject(f"{int(call[1]) * int(call[2])}]", at=call.end())
    print(PROMPT + answer.text)
