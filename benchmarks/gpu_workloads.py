"""The GPU workloads: on a cluster through its gRPC API, on transformers, and on the head alone."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import torch

from common.engine.backends.backend import Backend
from common.engine.backends.reference.gemm import Matrix
from common.engine.sampling.head import Head
from common.engine.sampling.readout import Readout
from common.protocol.jobs import PROMPT, Job, Lease, Scoring
from common.protocol.records import Columns
from splitfill import Client, Sampling, ScoreOptions
from splitfill._messages import generate_request
from splitfill.v1.inference_pb2_grpc import InferenceStub

Figures = dict[str, float]
GIB = 1 << 30
TOP_K = 5
_TURNS = 5
_CALL_LIMIT_S = 200
_MOST_DISTURBANCES = 200
_generator = np.random.default_rng(0)


@dataclass(frozen=True)
class Sizes:
    head_rows: int = 32768
    score_prompts: int = 8
    score_tokens: int = 2048
    # transformers would need 160 GiB for the long prompt's logits.
    long_tokens: int = 131072
    peer_long_tokens: int = 32768
    context: int = 512
    batches: tuple[int, ...] = (1, 64)
    new_tokens: int = 256
    peer_new_tokens: int = 48


def prompts(count: int, length: int) -> list[list[int]]:
    return _generator.integers(1, 1000, (count, length)).tolist()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], turns: int = _TURNS) -> float:
    seconds(work)  # compiles kernels and grows the allocator
    return statistics.median(seconds(work) for _ in range(turns))


def with_peak_gib(device: torch.device, measure: Callable[[], Figures]) -> Figures:
    """Adds what this process allocated on its card meanwhile."""
    if device.type != "cuda":
        return measure()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return measure() | {"added GiB": (torch.cuda.max_memory_allocated() - before) / GIB}


def head_alone(backend: Backend, hidden_size: int, vocab_size: int, rows: int) -> dict[str, Figures]:
    weight = (
        torch.randn(vocab_size, hidden_size, dtype=backend.ops.dtype, device=backend.device.torch) * hidden_size**-0.5
    )
    hidden = torch.randn(rows, hidden_size, dtype=backend.ops.dtype, device=backend.device.torch)
    tokens = _generator.integers(vocab_size, size=rows + 1).astype(np.int32)
    matrix = Matrix(backend.ops.gemm.allocate(weight.shape, weight.dtype, wide=False), *weight.shape)
    backend.ops.gemm.write(matrix, 0, weight)
    head = Head(backend, matrix, 0.0, lambda: None, fused=True)
    job, targets = Job(Lease("", 0), tokens, len(tokens)), backend.device.to_device(tokens[1:].astype(np.int64))

    def bare() -> None:
        for part in hidden.split(4096):
            torch.mm(part, weight.T)

    def ours(columns: Columns) -> Callable[[], object]:
        readout = Readout(job, PROMPT, range(rows), range(1, rows + 1), tokens, Scoring(columns))
        return lambda: list(head.launch(hidden, targets, [readout]).collect())

    def usual() -> None:
        for part, own in zip(hidden.split(8192), targets.split(8192), strict=True):
            _reduce_as_usual(part @ weight.T, own)

    floor = median_seconds(bare)
    works = {
        "own score": ours(Columns(logprob=True)),
        "top-5 and rank": ours(Columns(logprob=True, rank=True, top_k=TOP_K)),
        "log_softmax with top-5 and rank": usual,
    }
    return {
        "bare product": {"ms": 1e3 * floor},
        "the head's own tile": {"GiB": 4 * head.tile_rows * vocab_size / GIB},
    } | {
        name: with_peak_gib(
            backend.device.torch, lambda work=work: {"times the bare product": median_seconds(work) / floor}
        )
        for name, work in works.items()
    }


def _reduce_as_usual(logits: torch.Tensor, targets: torch.Tensor, rank: bool = True) -> list[torch.Tensor]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(-1, targets[..., None])
    columns = [own, *logprobs.topk(TOP_K)] + ([(logprobs >= own).sum(-1)] if rank else [])
    return [column.cpu() for column in columns]


def score(address: str, count: int, length: int, turns: int = _TURNS) -> Figures:
    batch = prompts(count, length)
    with Client(address, timeout=_CALL_LIMIT_S) as client:
        taken = median_seconds(lambda: client.score_batch(batch, ScoreOptions(top_k=TOP_K)), turns)
    return {"tokens/s": count * length / taken}


def peer_score(model: Any, count: int, length: int, turns: int = _TURNS) -> Figures:
    ids = torch.tensor(prompts(count, length), device=model.device)

    def work() -> None:
        _reduce_as_usual(model(ids, use_cache=False).logits, ids.roll(-1, 1), rank=False)

    return with_peak_gib(model.device, lambda: {"tokens/s": count * length / median_seconds(work, turns)})


def _token_times(address: str, batch: list[list[int]], new_tokens: int) -> list[np.ndarray]:
    """When each prompt's tokens arrived. One stream carries them all, so the client keeps up."""
    sampling = Sampling(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    times: list[list[float]] = [[] for _ in batch]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = generate_request(batch, sampling, return_text=False)
        for reply in InferenceStub(channel).Generate(request, timeout=_CALL_LIMIT_S):
            now = time.perf_counter()
            for part in reply.parts:
                times[part.prompt_index] += [now] * len(part.output.span.token_ids)
    return [np.array(own) for own in times]


def _steady(times: list[np.ndarray]) -> tuple[float, float]:
    """From when all have their first token until one has its last."""
    start, stop = max(own[0] for own in times), min(own[-1] for own in times)
    if start >= stop:
        raise RuntimeError("One choice ended before another began, so there was no steady state.")
    return start, stop


def decode(address: str, batch: int, sizes: Sizes) -> Figures:
    _token_times(address, prompts(batch, sizes.context), 4)
    times = _token_times(address, prompts(batch, sizes.context), sizes.new_tokens)
    start, stop = _steady(times)
    return {"tokens/s": sum(np.count_nonzero((own > start) & (own <= stop)) for own in times) / (stop - start)}


def peer_decode(model: Any, batch: int, sizes: Sizes) -> Figures:
    ids = torch.tensor(prompts(batch, sizes.context), device=model.device)

    def taken(count: int) -> float:
        limits = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return median_seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **limits), turns=1)

    return {"tokens/s": batch * sizes.peer_new_tokens / (taken(1 + sizes.peer_new_tokens) - taken(1))}


def token_gaps(address: str, sizes: Sizes, arriving_tokens: int | None) -> Figures:
    """Gaps of 8 streams while long prompts arrive back to back, each for this many tokens; None is quiet.

    A prompt for one token ships no KV and a prompt for two ships all of it, so the difference is what KV costs.
    """
    done, sampling = threading.Event(), Sampling(max_tokens=arriving_tokens, ignore_eos=True)

    def disturb() -> int:
        with Client(address, timeout=_CALL_LIMIT_S) as client:
            for count in range(_MOST_DISTURBANCES):
                if done.is_set() or not arriving_tokens:
                    return count
                client.generate(prompts(1, sizes.score_tokens)[0], sampling, return_text=False)
        return _MOST_DISTURBANCES

    with ThreadPoolExecutor(1) as thread:
        arrived = thread.submit(disturb)
        try:
            times = _token_times(address, prompts(8, sizes.context), sizes.new_tokens)
        finally:
            done.set()
    start, _ = _steady(times)
    gaps = 1e3 * np.concatenate([np.diff(own[own >= start]) for own in times])
    figures = {"median ms": np.median(gaps), "p99 ms": np.percentile(gaps, 99), "worst ms": gaps.max()}
    return figures | {"prompts that arrived": arrived.result()}
