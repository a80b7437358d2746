"""Measures the KV that each turn of a conversation ships to decode, with the prefix cache and without.

python -m benchmarks.conversation
"""

import argparse
from collections.abc import Iterator

import httpx

from benchmarks.cpu import MODEL, prompt_source
from splitfill import Client, LocalCluster, Sampling, Settings

_FIRST_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 500, 30, 50


def converse(model: str, turns: int, caching: bool) -> Iterator[tuple[int, int]]:
    """For each turn, the tokens of its prompt and the bytes that it shipped."""
    settings = Settings(model, port=0, grpc_port=0, kv_tokens=4096, prefix_cache=caching)
    new_tokens, shipped = prompt_source(12), 0
    with LocalCluster(settings) as cluster, Client(cluster.grpc_address) as client:
        history = new_tokens(_FIRST_TOKENS)
        for turn in range(turns):
            history += new_tokens(_QUESTION_TOKENS)
            generation = client.generate(history, Sampling(max_tokens=_ANSWER_TOKENS, seed=turn, ignore_eos=True))
            total = httpx.get(f"{cluster.http_url}/status", trust_env=False).json()["kv_transfer_bytes"]
            yield len(history), total - shipped
            history, shipped = history + generation.choices[0].token_ids.tolist(), total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=10)
    arguments = parser.parse_args()
    off, on = (list(converse(arguments.model, arguments.turns, caching)) for caching in (False, True))
    for turn, ((tokens, without), (_, with_cache)) in enumerate(zip(off, on, strict=True), 1):
        print(f"turn {turn}, {tokens:,} tokens: {without / 1e6:.1f} MB off, {with_cache / 1e6:.1f} MB on")
    print(f"in all: {sum(each for _, each in off) / 1e6:.1f} MB off, {sum(each for _, each in on) / 1e6:.1f} MB on")
