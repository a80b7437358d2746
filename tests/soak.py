"""python -m tests.soak [MINUTES]: seeded requests under cancels, retractions, kills, freezes and pauses.

Other clients read slowly, stall their uploads, and send requests at the documented limits.
Fails on a wrong or lost result, a page that does not come back, or memory that grows.
Every worker is a group of two ranks that divide the experts. One of each role is never killed, so that its memory has
time to show a leak.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from splitfill import Sampling
from tests.deploy.commands import served
from tests.support.checkpoints import write_checkpoint
from tests.support.clusters import wait_until
from tests.support.heavy_clients import MaximalRequests, SlowReader, stall_an_upload, with_retries
from tests.support.streams import SeededRequest, assert_same

CLIENTS = 8
SECONDS_BETWEEN_FAULTS = 8
# Every this many faults, all processes are paused instead, for longer than any heartbeat may take.
FAULTS_BETWEEN_PAUSES, PAUSE_S = 5, 12
MOST_GROWTH = 0.03


def repeat(action, seed, deadline, rest_s=0):
    """Counts the outcomes that the action names."""
    chance, counts = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        counts[with_retries(lambda: action(chance), counts)] += 1
        time.sleep(rest_s)
    return counts


def check_or_cancel(cluster, requests, chance):
    request, alone = chance.choice(requests)
    if chance.random() < 0.3:
        stream = request.stream(cluster.client)
        for _ in range(chance.randint(1, 10)):
            next(stream, None)
        stream.close()
        return "cancelled"
    assert_same(request.run(cluster.client), alone)
    return "checked"


def pause_everything(cluster, launcher, chance):
    """As `docker pause` does, but the processes wake in any order. Nothing may be taken for frozen."""
    wait_until(lambda: not any(worker["problem"] for worker in cluster.status()["workers"]), 120)
    everyone, losses = [launcher, *launcher.children()], cluster.status()["worker_losses"]
    for process in everyone:
        process.suspend()
    time.sleep(PAUSE_S)
    for process in chance.sample(everyone, len(everyone)):
        process.resume()
        time.sleep(0.2)
    time.sleep(2)
    assert set(launcher.children()) == set(everyone[1:]), "the launcher replaced a process after a pause"
    assert cluster.status()["worker_losses"] == losses, "the router gave up a worker after a pause"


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


def run_under_faults(cluster, launcher, actions, seconds, seed):
    """Each action has a client of its own, which rests for the given time between two runs."""
    deadline, chance, noticed = time.monotonic() + seconds, random.Random(seed), defaultdict(list)
    with ThreadPoolExecutor(len(actions)) as threads:
        clients = [threads.submit(repeat, action, chance.random(), deadline, rest_s) for action, rest_s in actions]
        turn = pauses = 0
        while time.monotonic() < deadline and not any(client.done() for client in clients):
            if turn % FAULTS_BETWEEN_PAUSES == 1:
                pause_everything(cluster, launcher, chance)
                pauses += 1
            else:
                how, noticed_s = break_something(cluster, chance)
                noticed[how].append(noticed_s)
            time.sleep(SECONDS_BETWEEN_FAULTS)
            turn += 1
        print(dict(sum((client.result() for client in clients), Counter())))
    print(f"{pauses} × a pause of {PAUSE_S} s; {cluster.status()['retractions']} retractions so far")
    for how, times in noticed.items():
        print(f"{len(times)} × {how}, noticed within {max(times):.2f} s")


def soak(cluster, launcher, minutes):
    """In two halves. Large requests come and go, so memory is read at rest after each."""
    batch = [SeededRequest(seed, max_tokens=[1, 2, 30, 120][seed % 4]) for seed in range(0, 120, 3)]
    requests = [(request, request.run(cluster.client)) for request in batch]
    heavy = SlowReader(cluster).run, partial(stall_an_upload, cluster), MaximalRequests(cluster).run
    actions = [(partial(check_or_cancel, cluster, requests), 0)] * CLIENTS + [(action, 3) for action in heavy]
    router = next(child for child in launcher.children() if "router" in child.cmdline())
    survivors = [psutil.Process(pid) for role in ("prefill", "decode") for pid in cluster.workers(role)[0]["pids"]]
    memory = []
    for half in range(2):
        run_under_faults(cluster, launcher, actions, 30 * minutes, half)
        cluster.wait_until_idle()
        print(f"Pools are empty. A cancelled request's pages are back in {seconds_to_free_pages(cluster):.2f} s.")
        memory.append([process.memory_info().rss / 2**20 for process in (router, *survivors)])
    grown = []
    for name, middle, end in zip(["router", "prefill 0", "prefill 1", "decode 0", "decode 1"], *memory, strict=True):
        print(f"{name}: {middle:.1f} MiB half-way, {end:.1f} MiB at the end")
        grown += [name] if end > middle * (1 + MOST_GROWTH) else []
    assert not grown, f"the memory of {' and '.join(grown)} grows"


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # The services would keep up to 128 MiB of freed memory for reuse, which would hide a leak or look like one.
    for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"):
        os.environ.setdefault(name, str(128 << 10))
    flags = "--prefill=2 --cp=2 --decode=2 --decode-ranks=2 --shard-weights --kv-tokens=448 --chunk-tokens=32"
    with (
        tempfile.TemporaryDirectory() as folder,
        served(write_checkpoint(Path(folder), "qwen3-moe"), *flags.split()) as running,
    ):
        soak(*running, float(sys.argv[1]) if len(sys.argv) > 1 else 10)
