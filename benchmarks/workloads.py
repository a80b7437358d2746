"""The CPU workloads. Each takes a target and a turn's inputs, and returns its figures."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.targets import Draws, LlamaCppServer, OpenAiServer, Prompt, Stream, Target, UnsupportedError
from benchmarks.texts import PROSE, REPEATING

Figures = dict[str, float]
NewPrompt = Callable[[int], Prompt]


@dataclass
class Inputs:
    """The same for every target in a turn."""

    # Random ids, which no cache has seen.
    new_prompt: NewPrompt
    # A user's message in the model's chat template.
    chat: Callable[[str], Prompt]
    turn: int
    # Of every length. Less than 1 only checks that all runs.
    scale: float = 1

    def length(self, tokens: int) -> int:
        return round(tokens * self.scale)

    def ids(self, tokens: int) -> Prompt:
        return self.new_prompt(self.length(tokens))

    def prose(self, count: int) -> list[Prompt]:
        return [self.chat(PROSE[(self.turn * count + number) % len(PROSE)]) for number in range(count)]

    def sampled(self, tokens: int) -> Draws:
        return Draws(self.length(tokens), temperature=0.7, top_k=20, top_p=0.95, seed=1 + 100 * self.turn)


def long(target: Target, inputs: Inputs) -> Figures:
    """One prompt of 4,096 tokens, top-5, and the peak memory that it adds to a new server."""
    prompt, added_mib = inputs.ids(4096), added_memory(target.pids)
    start = time.perf_counter()
    target.score([prompt], top_k=5)
    figures = {"s": time.perf_counter() - start}
    return figures | ({"added MiB": added_mib()} if target.pids and not inputs.turn else {})


def score(target: Target, inputs: Inputs) -> Figures:
    """4 prompts of 512 tokens, top-5, in one request. The mean logprob shows that all compute the same."""
    prompts = [inputs.ids(512) for _ in range(4)]
    start, tokens = time.perf_counter(), sum(map(len, prompts))
    total = sum(target.score(prompts, top_k=5))
    return {"tokens/s": tokens / (time.perf_counter() - start), "mean logprob": total / (tokens - len(prompts))}


def choices(target: Target, inputs: Inputs) -> Figures:
    """2 contexts of 600 tokens with 4 endings of 8, as 8 requests one after another."""
    prompts = multiple_choice(inputs.ids, contexts=2)
    start = time.perf_counter()
    for prompt in prompts:
        target.score([prompt], top_k=1)
    return {"s": time.perf_counter() - start}


def multiple_choice(new_prompt: NewPrompt, contexts: int = 8) -> list[Prompt]:
    return [context + new_prompt(8) for context in [new_prompt(600) for _ in range(contexts)] for _ in range(4)]


def repeat(target: Target, inputs: Inputs) -> Figures:
    """4 tasks whose answer repeats the prompt, one at a time, greedily, until the answer ends or has 80 tokens."""
    figures, streams, start = {}, [], time.perf_counter()
    for name, task in REPEATING.items():
        prompt, task_start = inputs.chat(task), time.perf_counter()
        streams += target.generate([prompt], Draws(inputs.length(80), ignore_eos=False))
        figures[f"{name}, tokens/s"] = len(streams[-1].ids) / (time.perf_counter() - task_start)
        figures[f"{name}, share copied"] = _share_copied(prompt, streams[-1].ids)
    return _rates(streams, start) | figures


def prose_1(target: Target, inputs: Inputs) -> Figures:
    """3 prompts, one at a time, with 64 tokens sampled for each."""
    return _one_at_a_time(target, inputs.prose(3), inputs.sampled(64))


def greedy_1(target: Target, inputs: Inputs) -> Figures:
    """2 prompts, one at a time, with 64 greedy tokens for each."""
    return _one_at_a_time(target, inputs.prose(2), Draws(inputs.length(64)))


def prose_16(target: Target, inputs: Inputs) -> Figures:
    """16 streams of 64 tokens: greedy, and straight before or after that sampled."""
    figures, prompts = {}, inputs.prose(16)
    kinds = [("greedy", Draws(inputs.length(64))), ("sampled", inputs.sampled(64))]
    for kind, draws in reversed(kinds) if inputs.turn % 2 else kinds:
        start = time.perf_counter()
        tokens = sum(len(stream.ids) for stream in target.generate(prompts, draws))
        figures[f"{kind} tokens/s"] = tokens / (time.perf_counter() - start)
    return figures


def interference(target: Target, inputs: Inputs) -> Figures:
    """Scoring 1,000 tokens alone and beside 4 sampled streams, and what that does to the streams."""
    if not isinstance(target, OpenAiServer):
        raise UnsupportedError("No request can join a batch that is running.")

    def read_prompt() -> tuple[float, float]:
        prompt, start = inputs.ids(1000), time.perf_counter()
        if isinstance(target, LlamaCppServer):  # without scores, which is less work
            target.generate([prompt], Draws(1))
        else:
            target.score([prompt], top_k=1)
        return start, time.perf_counter()

    # A seed kills vLLM 0.32 on the CPU when it cuts a prompt into chunks.
    draws = replace(inputs.sampled(0), max_tokens=1000, seed=None)
    alone, stop = read_prompt(), threading.Event()
    with target.streaming(inputs.prose(4), draws, stop) as streams:
        try:
            while min(len(stream.ids) for stream in streams) < inputs.length(32) and not stop.wait(0.05):
                pass
            start, end = read_prompt()
        finally:
            stop.set()
    if min(stream.times[-1] for stream in streams) < end:
        raise RuntimeError("A stream ended before the prompt beside it.")
    quiet_ms = np.median(_gaps_ms(streams, max(stream.times[0] for stream in streams), start))
    busy_ms, tokens = _gaps_ms(streams, start, end), sum(start < at <= end for each in streams for at in each.times)
    return {
        "alone s": alone[1] - alone[0],
        "beside s": end - start,
        "beside / alone": (end - start) / (alone[1] - alone[0]),
        "quiet gap ms": quiet_ms,
        "median gap ms": np.median(busy_ms),
        "p99 gap ms": np.percentile(busy_ms, 99),
        "worst gap ms": max(busy_ms),
        "p99 / quiet": np.percentile(busy_ms, 99) / quiet_ms,
        "streams' tokens/s meanwhile": tokens / (end - start),
    }


WORKLOADS = {each.__name__: each for each in (long, score, choices, repeat, prose_1, greedy_1, prose_16, interference)}


def _one_at_a_time(target: Target, prompts: Sequence[Prompt], draws: Draws) -> Figures:
    start = time.perf_counter()
    return _rates([target.generate([prompt], draws)[0] for prompt in prompts], start)


def _rates(streams: Sequence[Stream], start: float) -> Figures:
    """Of streams that ran one after another: with the time of their prompts, and without."""
    tokens, decoding_s = sum(len(each.ids) for each in streams), sum(each.times[-1] - each.times[0] for each in streams)
    later = sum(at > each.times[0] for each in streams for at in each.times)
    return {"tokens/s": tokens / (time.perf_counter() - start), "tokens/s after the first": later / decoding_s}


def _share_copied(prompt: Prompt, output: list[int]) -> float:
    """Of the output's runs of three tokens, the share that the prompt has too."""
    known, runs = ([tuple(ids[at : at + 3]) for at in range(len(ids) - 2)] for ids in (prompt, output))
    return sum(run in known for run in runs) / max(1, len(runs))


def _gaps_ms(streams: Sequence[Stream], start: float, end: float) -> list[float]:
    """The waits for a stream's next tokens that began or ended between these times."""
    waits = [wait for stream in streams for wait in pairwise(stream.times)]
    return [1e3 * (until - since) for since, until in waits if since < until and start < until and since < end]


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
