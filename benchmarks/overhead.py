"""What the services cost beside the model, measured on a model that costs almost nothing.

python -m benchmarks.overhead
"""

import argparse
import asyncio
import gc
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx
import psutil

from benchmarks.cpu import prompt_source
from benchmarks.workloads import added_memory
from splitfill import AsyncClient, LocalCluster, Sampling, Settings

TINY = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
}
USUAL_REQUESTS = 1000
new_prompt = prompt_source(time.time_ns(), vocab_size=TINY["vocab_size"])


async def short_scores(client: AsyncClient, count: int = 4096, in_flight: int = 256) -> float:
    """Calls of one 16-token prompt each."""
    prompts = [new_prompt(16) for _ in range(count)]

    async def caller() -> None:
        while prompts:
            await client.score(prompts.pop())

    return count / await seconds(lambda: asyncio.gather(*(caller() for _ in range(in_flight))))


async def streamed_tokens(client: AsyncClient, streams: int = 128, tokens: int = 256) -> float:
    async def read(prompt: list[int]) -> None:
        updates = client.stream(prompt, Sampling(max_tokens=tokens, temperature=0))
        assert sum([len(choice.token_ids) async for update in updates for choice in update.choices]) == tokens

    return streams * tokens / await seconds(lambda: asyncio.gather(*(read(new_prompt(16)) for _ in range(streams))))


async def seconds(work: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await work()
    return time.perf_counter() - start


async def rendering(cluster: LocalCluster) -> dict[str, float]:
    """8,000 positions × top-20 as JSON. They come from the cache, while /health is asked without a pause."""
    body = {"prompt": new_prompt(8000), "echo": True, "logprobs": 20, "max_tokens": 0}
    async with httpx.AsyncClient(base_url=cluster.http_url, timeout=60, trust_env=False) as http:
        (await http.post("/v1/completions", json=body)).raise_for_status()
        reply, waits = asyncio.create_task(seconds(lambda: http.post("/v1/completions", json=body))), []
        while not reply.done():
            waits.append(await seconds(lambda: http.get("/health")))
    return {"8,000 × top-20 as JSON: ms": 1e3 * reply.result(), "slowest /health meanwhile: ms": 1e3 * max(waits)}


async def measure(cluster: LocalCluster, turns: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = defaultdict(list)
    router = next(child.pid for child in psutil.Process().children() if "router" in child.cmdline())
    # As in the services. This process would otherwise spend a tenth of the cores on collecting its own garbage.
    gc.set_threshold(50_000)
    gc.freeze()
    async with AsyncClient(cluster.grpc_address) as client:
        await short_scores(client, 64, 8)
        for turn in range(turns):
            for count in (USUAL_REQUESTS, 10 * USUAL_REQUESTS):
                added_mib = added_memory([router])
                results[f"{count:,} calls at once: s"].append(count / await short_scores(client, count, count))
                if not turn:  # later turns reuse the memory that the first one took
                    results[f"{count:,} calls at once: router's added MiB"].append(added_mib())
            results["short scores: requests/s"].append(await short_scores(client))
            results["streaming: tokens/s"].append(await streamed_tokens(client))
            for name, value in (await rendering(cluster)).items():
                results[name].append(value)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY))
        with LocalCluster(Settings(folder, port=0, grpc_port=0, device="cpu", random_weights=True)) as running:
            for figure, values in asyncio.run(measure(running, turns)).items():
                print(f"{figure:45} {statistics.median(values):10.2f}   ({min(values):.2f} to {max(values):.2f})")
