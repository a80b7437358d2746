"""The CPU workloads. Each takes a target and a source of fresh token ids, and returns its figures."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.targets import Prompt, Target

Figures = dict[str, float]
NewPrompt = Callable[[int], Prompt]
LONG_TOKENS = 8000


def score(target: Target, new_prompt: NewPrompt) -> Figures:
    """16 prompts of 512 tokens, top-5, in one request."""
    prompts = [new_prompt(512) for _ in range(16)]
    start = time.perf_counter()
    totals = target.score(prompts, top_k=5)
    return {"tokens/s": 16 * 512 / (time.perf_counter() - start), "mean logprob": sum(totals) / (16 * 511)}


def choices(target: Target, new_prompt: NewPrompt) -> Figures:
    """8 contexts of 600 tokens with 4 endings of 8, as 32 requests one after another."""
    prompts = multiple_choice(new_prompt)
    start = time.perf_counter()
    for prompt in prompts:
        target.score([prompt], top_k=1)
    return {"s": time.perf_counter() - start}


def multiple_choice(new_prompt: NewPrompt, contexts: int = 8) -> list[Prompt]:
    return [context + new_prompt(8) for context in [new_prompt(600) for _ in range(contexts)] for _ in range(4)]


def long(target: Target, new_prompt: NewPrompt) -> Figures:
    """One prompt of 8,000 tokens, top-5, and the peak memory that it adds."""
    prompt, added_mib = new_prompt(LONG_TOKENS), added_memory(target.pids)
    start = time.perf_counter()
    target.score([prompt], top_k=5)
    return {"s": time.perf_counter() - start, "added MiB": added_mib()}


def generate(target: Target, new_prompt: NewPrompt) -> Figures:
    """128 tokens in and 64 out, on 1 stream and on 16. The time includes the prompts."""
    figures = {}
    for streams in (1, 16):
        start = time.perf_counter()
        target.generate([new_prompt(128) for _ in range(streams)], 64)
        figures[f"tokens/s on {streams}"] = streams * 64 / (time.perf_counter() - start)
    return figures


def interference(target: Target, new_prompt: NewPrompt) -> Figures:
    """Gaps between the tokens of 4 streams: alone, and while 2,000-token prompts arrive back to back."""

    def gaps_ms() -> np.ndarray:
        streams = target.generate([new_prompt(32) for _ in range(4)], 96)
        all_running = max(times[0] for times in streams)
        return 1e3 * np.concatenate([np.diff([at for at in times if at >= all_running]) for times in streams])

    def disturb() -> None:
        streams_done.wait(1)  # lets the streams begin
        for prompt in long_prompts:
            if not streams_done.is_set():
                target.score([prompt], top_k=1)

    quiet, streams_done = gaps_ms(), threading.Event()
    long_prompts = [new_prompt(2000) for _ in range(8)]
    with ThreadPoolExecutor(1) as thread:
        disturbance = thread.submit(disturb)
        try:
            busy = gaps_ms()
        finally:
            streams_done.set()
        disturbance.result()
    return {"quiet gap ms": np.median(quiet), "p99 gap ms": np.percentile(busy, 99), "worst gap ms": busy.max()}


WORKLOADS = {workload.__name__: workload for workload in (score, choices, long, generate, interference)}


def added_memory(pids: Sequence[int]) -> Callable[[], float]:
    """The result gives the peak MiB above what is resident now; NaN without the processes or Linux's counters."""

    def mib(field: str) -> float:
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(re.findall(rf"{field}:\s+(\d+)", status)[0]) for status in statuses) / 1024

    try:
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
    except OSError:
        pids = ()
    before = mib("VmRSS")
    return lambda: mib("VmHWM") - before if pids else float("nan")
