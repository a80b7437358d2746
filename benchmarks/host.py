"""The host's CPU time for each streamed token, with a full batch on a model that costs almost nothing.

python -m benchmarks.host                    # this checkout
python -m benchmarks.host . ../older         # several, in alternating turns
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import grpc
import httpx
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.overhead import TINY, new_prompt
from splitfill.v1 import inference_pb2 as pb

STREAMS = 256
# For each stream: the tokens that are measured, and a limit that none reaches before that.
MEASURED_TOKENS, MAX_TOKENS = 100, 1000
# It runs in the checkout, and so imports that one's code.
SERVE = """
import sys
from splitfill import LocalCluster, Settings
settings = Settings(sys.argv[1], port=0, grpc_port=0, device="cpu", random_weights=True, kv_tokens=1 << 18)
with LocalCluster(settings) as cluster:
    print(cluster.http_url, cluster.grpc_address, flush=True)
    sys.stdin.read()
"""


class Server(NamedTuple):
    http_url: str
    grpc_address: str
    router: psutil.Process
    decode: psutil.Process


@contextmanager
def serving(checkout: str, model: str) -> Iterator[Server]:
    command = [sys.executable, "-c", SERVE, model]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}  # threads that spin would count as work
    with subprocess.Popen(command, cwd=checkout, env=alone, stdin=PIPE, stdout=PIPE, text=True) as launcher:
        addresses, children = launcher.stdout.readline().split(), psutil.Process(launcher.pid).children()
        services = [next(each for each in children if name in each.cmdline()) for name in ("router", "decode_worker")]
        yield Server(*addresses, *services)


def write_model(folder: str) -> None:
    Path(folder, "config.json").write_text(json.dumps(TINY))
    tokenizer = Tokenizer(models.WordLevel({f"▁w{index}": index for index in range(TINY["vocab_size"])}, "▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(Path(folder, "tokenizer.json")))


async def over_grpc(server: Server, channel: grpc.aio.Channel) -> AsyncIterator[int]:
    """Yields a count of messages. Neither client parses them, so that the cores are the server's."""
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(tokens=pb.TokenIds(ids=new_prompt(16)))],
        sampling=pb.Sampling(max_tokens=MAX_TOKENS, temperature=1, ignore_eos=True),
        output_scores=pb.ScoreOptions(top_k=1),
        return_text=True,
    )
    async for _ in channel.unary_stream("/splitfill.v1.Inference/Generate")(request.SerializeToString()):
        yield 1


async def over_http(server: Server, channel: grpc.aio.Channel) -> AsyncIterator[int]:
    fields = {"prompt": new_prompt(16), "max_tokens": MAX_TOKENS, "ignore_eos": True, "logprobs": 1, "stream": True}
    url, body = httpx.URL(server.http_url), json.dumps(fields)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    try:
        headers = f"Host: {url.host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        assert b" 200 " in (status := await reader.readline()), status
        while data := await reader.read(1 << 16):
            yield data.count(b"data: ")
    finally:
        writer.close()


def cpu_seconds(server: Server) -> dict[str, float]:
    """Decode's other threads run the model, collect its results, and serve gRPC."""
    threads = {thread.id: thread.user_time + thread.system_time for thread in server.decode.threads()}
    return {
        "router": sum(server.router.cpu_times()[:2]),
        "decode's event loop": threads.pop(server.decode.pid),
        "decode's other threads": sum(threads.values()),
    }


async def measure(server: Server, stream) -> dict[str, float]:
    """From when every stream runs, so that no request's admission counts."""
    messages = [0] * STREAMS

    async def read(number: int) -> None:
        async for count in stream(server, channel):
            messages[number] += count

    async def status() -> dict:
        await asyncio.sleep(0.25)
        for reader in filter(asyncio.Task.done, readers):
            raise RuntimeError("A stream ended early.") from reader.exception()
        return (await http.get("/status")).json()

    async with (
        grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        httpx.AsyncClient(base_url=server.http_url, timeout=60, trust_env=False) as http,
    ):
        readers = [asyncio.create_task(read(number)) for number in range(STREAMS)]
        while min(messages) < 3:
            await status()
        first, before, first_messages = (await status())["output_tokens"], cpu_seconds(server), sum(messages)
        while (tokens := (await status())["output_tokens"] - first) < STREAMS * MEASURED_TOKENS:
            pass
        used = {name: seconds - before[name] for name, seconds in cpu_seconds(server).items()}
        tokens_a_message = tokens / (sum(messages) - first_messages)
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
        readers.clear()
        while any(worker["running"] for worker in (await status())["workers"]):
            pass
    used["all"] = sum(used.values())
    figures = {f"{name}: µs a token": 1e6 * seconds / tokens for name, seconds in used.items()}
    return figures | {"tokens a message": tokens_a_message}


async def main(servers: dict[str, Server], turns: int) -> None:
    results: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(turns):
        for api, stream in (("gRPC", over_grpc), ("OpenAI", over_http)):
            for checkout, server in servers.items():
                for figure, value in (await measure(server, stream)).items():
                    results[api, figure][checkout].append(value)
                print(f"Measured {api} on {checkout}.", file=sys.stderr)
    print(" " * 44, *(f"{checkout:>24}" for checkout in servers))
    for (api, figure), by_checkout in results.items():
        cells = [f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in by_checkout.values()]
        print(f"{api:7}{figure:37}", *(f"{cell:>24}" for cell in cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="*", default=["."])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(folder)
        running = {checkout: stack.enter_context(serving(checkout, folder)) for checkout in arguments.checkouts}
        asyncio.run(main(running, arguments.turns))
