"""Samples answers on forks of one session, and goes on with the likeliest.

Usage: python best_of_n.py [HOST:PORT]
"""

import contextlib
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import kvrelay


def answer(fork: kvrelay.Session, seed: int) -> tuple[float, str]:
    """The mean log-probability of an answer's tokens, and its text."""
    question = [{"role": "user", "content": "Write one sentence about the sea."}]
    (choice,) = fork.generate(question, seed=seed, max_tokens=60, logprobs=0).choices
    return statistics.mean(token.logprob for token in choice.logprobs), choice.text


with kvrelay.Client(*sys.argv[1:]) as client, contextlib.ExitStack() as sessions:
    parent = sessions.enter_context(client.create_session())
    parent.add_turn("Hello!", "Hello! What would you like to know?")
    forks = [sessions.enter_context(parent.fork()) for _ in range(4)]  # copies no KV
    with ThreadPoolExecutor() as pool:  # the worker decodes them as one batch
        answers = dict(zip(forks, pool.map(answer, forks, range(len(forks))), strict=True))

    best = max(forks, key=lambda fork: answers[fork])
    for fork, (score, text) in answers.items():
        print(f"{'*' if fork is best else ' '} {score:6.2f} {text!r}")
    thanks = [{"role": "user", "content": "Thank you."}]
    print(best.generate(thanks, temperature=0, max_tokens=40).text)
