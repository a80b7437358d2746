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
import time
from collections import defaultdict
from collections.abc import Iterator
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

STREAMS, TOKENS = 256, 240
# It runs in the checkout, and so imports that one's code.
SERVE = """
import sys
from splitfill import LocalCluster, Settings
settings = Settings(sys.argv[1], port=0, grpc_port=0, device="cpu", random_weights=True, kv_tokens=1 << 16)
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


async def over_grpc(server: Server, channel: grpc.aio.Channel) -> int:
    """The number of messages. Neither client parses them, so that the cores are the server's."""
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(tokens=pb.TokenIds(ids=new_prompt(16)))],
        sampling=pb.Sampling(max_tokens=TOKENS, temperature=1, ignore_eos=True),
        output_scores=pb.ScoreOptions(top_k=1),
        return_text=True,
    )
    replies = channel.unary_stream("/splitfill.v1.Inference/Generate")(request.SerializeToString())
    return len([None async for _ in replies])


async def over_http(server: Server, channel: grpc.aio.Channel) -> int:
    fields = {"prompt": new_prompt(16), "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 1, "stream": True}
    url, body = httpx.URL(server.http_url), json.dumps(fields)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    headers = f"Host: {url.host}\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    assert b'"finish_reason":"length"' in reply, reply[-500:]
    return reply.count(b"data: {")


def cpu_seconds(server: Server) -> dict[str, float]:
    """Decode's other threads run the model, collect its results, and serve gRPC."""
    threads = {thread.id: thread.user_time + thread.system_time for thread in server.decode.threads()}
    return {
        "router": sum(server.router.cpu_times()[:2]),
        "decode's event loop": threads.pop(server.decode.pid),
        "decode's other threads": sum(threads.values()),
    }


async def measure(server: Server, stream) -> dict[str, float]:
    """From when the router has all the requests until their last token."""
    async with (
        grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        httpx.AsyncClient(base_url=server.http_url, timeout=60, trust_env=False) as http,
    ):
        readers = asyncio.gather(*(stream(server, channel) for _ in range(STREAMS)))
        server.decode.suspend()  # so that all begin together: a router that streams accepts calls slowly
        try:
            while not readers.done() and (await http.get("/status")).json()["requests"] < STREAMS:
                await asyncio.sleep(0.1)
            before, start_s = cpu_seconds(server), time.perf_counter()
        finally:
            server.decode.resume()
        messages, tokens = sum(await readers), STREAMS * TOKENS
        step_ms = 1e3 * (time.perf_counter() - start_s) / TOKENS
    used = {name: seconds - before[name] for name, seconds in cpu_seconds(server).items()}
    used["all"] = sum(used.values())
    figures = {f"{name}: µs a token": 1e6 * seconds / tokens for name, seconds in used.items()}
    return figures | {"tokens a message": tokens / messages, "clients get a step every: ms": step_ms}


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
