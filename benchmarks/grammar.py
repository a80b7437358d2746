"""What a JSON schema costs 16 streams.

python -m benchmarks.grammar [MODEL]

Every stream runs to the same length. Speculation is off, since JSON repeats itself and would gain more from it.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from splitfill import Client, LocalCluster, Sampling, Settings

STREAMS, TOKENS, TURNS = 16, 96, 10
PROMPT = "Reviews of restaurants, as JSON:\n"
FREE = Sampling(max_tokens=TOKENS, temperature=1, ignore_eos=True)


def under_schema(most_stars: int) -> Sampling:
    fields = {
        "name": {"type": "string"},
        "cuisine": {"enum": ["French", "Indian", "Mexican", "other"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": most_stars},
        "dishes": {"type": "array", "items": {"type": "string"}},
        "summary": {"type": "string", "maxLength": 200},
    }
    review = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return replace(FREE, ignore_eos=False, json_schema={"type": "array", "items": review, "minItems": TOKENS})


def tokens_per_s(client: Client, requests: list[Sampling], turn: int) -> float:
    def count(index: int) -> int:
        updates = client.stream(PROMPT, replace(requests[index], seed=turn * STREAMS + index))
        return sum(len(choice.token_ids) for update in updates for choice in update.choices)

    started_s = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as threads:
        tokens = sum(threads.map(count, range(STREAMS)))
    assert tokens == STREAMS * TOKENS
    return tokens / (time.perf_counter() - started_s)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    rates: dict[str, list[float]] = {"free": [], "one schema": [], "a new schema each": []}
    settings = Settings(model, port=0, grpc_port=0, speculate="off")
    with LocalCluster(settings) as cluster, Client(cluster.grpc_address) as client:
        for turn in range(TURNS + 1):  # the first warms up
            own = [under_schema(6 + turn * STREAMS + index) for index in range(STREAMS)]
            sides = list(zip(rates, ([FREE] * STREAMS, [under_schema(5)] * STREAMS, own), strict=True))
            for name, requests in sides[::-1] if turn % 2 else sides:
                rate = tokens_per_s(client, requests, turn)
                rates[name] += [rate] if turn else []
    for name, own_rates in rates.items():
        shares = [rate / free for rate, free in zip(own_rates, rates["free"], strict=True)]
        spread = f"{statistics.median(shares):.3f} of free ({min(shares):.2f} to {max(shares):.2f})"
        print(f"{name}: {statistics.median(own_rates):.0f} tokens/s, {spread}")


if __name__ == "__main__":
    main(*sys.argv[1:])
