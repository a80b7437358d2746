"""Measures the prefix cache: what it saves through the HTTP API, and what it costs.

python -m benchmarks.prefix_cache
"""

import argparse
import contextlib
import cProfile
import pstats
import random
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from benchmarks.cpu import MODEL, prompt_source, start_splitfill
from benchmarks.targets import Prompt, Target
from benchmarks.workloads import multiple_choice
from common.cache.pages import PageAllocator
from common.protocol.jobs import Job, Lease, Scoring
from common.protocol.records import Columns
from prefill_worker.engine import open_prefill
from prefill_worker.plan import Plan
from prefill_worker.prompt import StepLimits
from prefill_worker.runner import PrefillRunner
from prefill_worker.scheduler import PrefillScheduler
from splitfill.settings import Assignment, Settings

_POOL_TOKENS = 8192


def seconds(target: Target, prompts: Sequence[Prompt], top_k: int = 1) -> float:
    start = time.perf_counter()
    target.score(prompts, top_k)
    return time.perf_counter() - start


def savings(model: str, turns: int) -> None:
    with contextlib.ExitStack() as stack:
        on, off = (start_splitfill(stack, model, kv_tokens=_POOL_TOKENS, prefix_cache=each) for each in (True, False))
        for server in (on, off):  # so that no page of a pool is new to its process
            server.score([prompt_source(12, number)(512) for number in range(_POOL_TOKENS // 512)], 1)
        for number, (order, batched) in enumerate((o, b) for b in (False, True) for o in ("in order", "shuffled")):
            pairs = []
            for turn in range(turns):
                prompts = multiple_choice(prompt_source(number, turn))
                if order == "shuffled":
                    random.Random(turn).shuffle(prompts)
                requests = [prompts] if batched else [[prompt] for prompt in prompts]
                # Turn about for each request, so that both see the same machine.
                pairs.append(np.sum([(seconds(off, request), seconds(on, request)) for request in requests], axis=0))
            without, with_cache = np.median(pairs, axis=0)
            ratio = statistics.median(off_s / on_s for off_s, on_s in pairs)
            how = "batched" if batched else "one by one"
            print(f"choices, {order}, {how}: {without:.1f} s off, {with_cache:.1f} s on, {ratio:.2f}×", flush=True)
        prompts = [prompt_source(9, turn)(2000) for turn in range(3)]
        first, again = np.median([[seconds(on, [prompt], 5) for _ in range(2)] for prompt in prompts], axis=0)
        print(f"2,000 tokens: {first:.2f} s, again {1e3 * again:.0f} ms ({again / first:.1%})")


def run_alone(scheduler: PrefillScheduler, prompt: Prompt, execute: Callable[[Plan], object]) -> None:
    scoring = Scoring(Columns(logprob=True, top_k=5))
    scheduler.add(Job(Lease("r", 0), np.array(prompt, np.int32), len(prompt), prompt_scoring=scoring))
    while plan := scheduler.plan():
        execute(plan)
        scheduler.record(plan, [])


def new_scheduler(tokens: int) -> PrefillScheduler:
    return PrefillScheduler(PageAllocator(tokens // 16, 16), StepLimits(512), lambda *_: None, lambda _: False)


@torch.inference_mode()
def overhead(model: str) -> None:
    """A profile of prefill on prompts that share nothing, in a pool small enough to evict."""
    engine = open_prefill(Assignment(Settings(model, device="cpu", kv_tokens=2048), "")).engine
    runner, scheduler, new_prompt = PrefillRunner(engine, caching=True), new_scheduler(2048), prompt_source(10)
    with cProfile.Profile() as profile:
        for _ in range(8):
            run_alone(scheduler, new_prompt(512), lambda plan: runner.launch(plan)())
    stats = pstats.Stats(profile).stats
    total = sum(row[3] for (_, _, name), row in stats.items() if name == "run_alone")
    cache = sum(row[3] for (file, _, _), row in stats.items() if file.endswith("score_store.py"))
    cache += sum(
        row[3] for (file, _, name), row in stats.items() if file.endswith("scheduler.py") and name in ("plan", "record")
    )
    print(f"nothing to share: the cache and all scheduling take {cache / total:.2%} of prefill")


def scaling() -> None:
    """Scheduling alone, in a full cache: each prompt shares half of an earlier one, and evicts for the rest."""
    for tokens in (1 << 14, 1 << 20):
        scheduler, new_prompt = new_scheduler(tokens), prompt_source(11)
        for _ in range(tokens // 128):
            run_alone(scheduler, new_prompt(129), lambda _: None)
        stems = [new_prompt(500) for _ in range(500)]
        prompts = [stem + new_prompt(500) for stem in stems for _ in range(2)]
        start = time.perf_counter()
        for prompt in prompts:
            run_alone(scheduler, prompt, lambda _: None)
        each_ms = 1e3 * (time.perf_counter() - start) / len(prompts)
        print(f"{scheduler.load().kv_pages_cached * 16:,} tokens cached: {each_ms:.2f} ms to schedule 1,000 tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    savings(arguments.model, arguments.turns)
    overhead(arguments.model)
    scaling()
