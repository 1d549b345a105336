"""Saves a long document's KV. A later run loads it, and computes only the question.

Usage: python save_document.py DOCUMENT QUESTION [HOST:PORT]
"""

import sys
from pathlib import Path

import kvrelay

document, question = Path(sys.argv[1]), sys.argv[2]
cache = document.with_name(document.name + ".safetensors")

with kvrelay.Client(*sys.argv[3:]) as client, client.create_session() as session:
    if cache.exists() and cache.stat().st_mtime >= document.stat().st_mtime:
        session.load(cache)
        print(f"loaded {cache}")
    else:
        session.append(document.read_text(encoding="utf-8"))
        session.save(cache)
        print(f"saved {cache}")

    reply = session.generate(f"\nQ: {question}\nA:", temperature=0, max_tokens=60, stop="\n")
    print(reply.text)
    print(f"({reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens were cached)")
