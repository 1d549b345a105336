"""A chat on standard input. The worker keeps the history, so a turn computes only its own tokens.

Usage: python chat.py [HOST:PORT]
"""

import sys

import kvrelay

with kvrelay.Client(*sys.argv[1:]) as client, client.create_session(ttl_seconds=3600) as session:
    for line in sys.stdin:
        message = {"role": "user", "content": line.strip()}
        for piece in session.stream([message], temperature=0, max_tokens=200):
            print(piece.text, end="", flush=True)
        print(f"\n({piece.usage.cached_tokens} of {piece.usage.prompt_tokens} tokens were cached)")
