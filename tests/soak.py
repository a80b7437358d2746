"""python -m tests.soak [MINUTES]: seeded requests under cancels, retractions, kills and freezes.

Fails on a wrong or lost result, a page that does not come back, or memory that grows.
One prefill group and one decode worker are never killed, so that their memory has time to show a leak.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from splitfill import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import processes, wait_until
from tests.support.streams import SeededRequest, assert_same

CLIENTS = 8
SECONDS_BETWEEN_FAULTS = 8
MOST_GROWTH = 0.03


def use(cluster, requests, seed, deadline):
    chance, counts = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        request, alone = chance.choice(requests)
        if chance.random() < 0.3:
            stream = request.stream(cluster.client)
            for _ in range(chance.randint(1, 10)):
                next(stream, None)
            stream.close()
            counts["cancelled"] += 1
        else:
            assert_same(request.run(cluster.client), alone)
            counts["checked"] += 1
    return counts


def break_something(cluster, chance):
    """Returns what was done, and how long the router took to notice."""
    role, how = chance.choice(["prefill", "decode"]), chance.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP])
    pid, losses = chance.choice(cluster.workers(role)[1]["pids"]), cluster.status()["worker_losses"]
    start = time.monotonic()
    os.kill(pid, how)
    wait_until(lambda: cluster.status()["worker_losses"] > losses)
    noticed_s = time.monotonic() - start
    wait_until(lambda: cluster.workers(role)[1]["pids"], 120)
    return how.name, noticed_s


def seconds_to_free_pages(cluster):
    stream = cluster.client.stream([1, 2, 3], Sampling(max_tokens=300, ignore_eos=True))
    next(stream)
    start = time.monotonic()
    stream.close()
    cluster.wait_until_idle()
    return time.monotonic() - start


def soak(cluster, minutes):
    batch = [SeededRequest(seed, max_tokens=[1, 2, 30, 120][seed % 4]) for seed in range(0, 120, 3)]
    requests = [(request, request.run(cluster.client)) for request in batch]
    router = next(child for child in psutil.Process().children() if "router" in child.cmdline())
    survivors = [psutil.Process(pid) for role in ("prefill", "decode") for pid in cluster.workers(role)[0]["pids"]]
    deadline, chance = time.monotonic() + 60 * minutes, random.Random(0)
    noticed, memory = defaultdict(list), []
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(use, cluster, requests, seed, deadline) for seed in range(CLIENTS)]
        while not any(client.done() for client in clients):
            how, seconds = break_something(cluster, chance)
            noticed[how].append(seconds)
            time.sleep(SECONDS_BETWEEN_FAULTS)
            memory.append([process.memory_info().rss / 2**20 for process in (router, *survivors)])
        print(
            dict(sum((client.result() for client in clients), Counter())),
            cluster.status()["retractions"],
            "retractions",
        )
    for how, seconds in noticed.items():
        print(f"{len(seconds)} × {how}, noticed within {max(seconds):.2f} s")
    cluster.wait_until_idle()
    print(f"Pools are empty. A cancelled request's pages are back in {seconds_to_free_pages(cluster):.2f} s.")
    for name, middle, end in zip(
        ["router", "rank 0", "rank 1", "decode"], memory[len(memory) // 2], memory[-1], strict=True
    ):
        print(f"{name}: {middle:.1f} MiB half-way, {end:.1f} MiB at the end")
        assert end <= middle * (1 + MOST_GROWTH), f"the memory of {name} grows"


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        flags = {"prefill": 2, "cp": 2, "decode": 2, "kv_tokens": 448, "chunk_tokens": 32}
        with processes(write_checkpoint(Path(folder), "llama"), **flags) as running:
            soak(running, float(sys.argv[1]) if len(sys.argv) > 1 else 10)
