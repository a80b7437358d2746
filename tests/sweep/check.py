"""One family against transformers: whole, in chunks, on three ranks, and token by token."""

import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers

from common.cache.pages import Shard, StatePages
from common.checkpoint import Checkpoint
from common.engine.batch import SequenceRows
from common.engine.engine import Engine
from common.engine.hosted.decoder import build
from common.engine.hosted.errors import UnsupportedError
from common.engine.models import FAMILIES
from common.engine.pool import KvPool
from splitfill import Settings
from splitfill.errors import StartupError
from tests.support import oracle
from tests.support.engines import poison, prefill_parts
from tests.sweep import tiny

_TOKENS, _RANKS = 70, 3
SAME_BITS, MATCHES, REFUSED, NOT_BUILT, WRONG = "same bits", "matches", "refused", "not built", "WRONG"


class Result(NamedTuple):
    verdict: str
    detail: str


def check(model_type, model_impl="auto", **changes):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny.write(folder, model_type, **changes)
        except Exception as error:
            return _without_weights(model_type) or Result(NOT_BUILT, " ".join(repr(error).split())[:200])
        try:
            engine = prefill_parts(model, model_impl=model_impl, kv_tokens=256).engine
        except StartupError as error:
            return Result(REFUSED, str(error).partition(", since ")[2].partition(". docs/")[0] or str(error))
        tokens = torch.tensor(oracle.random_prompt(min(_TOKENS, Checkpoint(Settings(model)).max_model_len), 0))
        try:
            return _compare(engine, tokens, _reference(model, model_type, tokens).log_softmax(1))
        except Exception as error:
            return Result(WRONG, repr(error))


def _without_weights(model_type):
    """Many refusals need only the family's default config."""
    try:
        build(transformers.AutoConfig.for_model(model_type).get_text_config(), torch.float32, tied=False)
    except Exception as error:
        return (
            Result(REFUSED, str(error)) if isinstance(error, UnsupportedError) and model_type not in FAMILIES else None
        )
    return None


@torch.no_grad()
def _reference(model, model_type, tokens):
    if model_type == "diffusion_gemma":
        return oracle.logits(model, tokens)
    reference = tiny.auto_class(model_type).from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return reference(input_ids=tokens[None], use_cache=False).logits[0]


def _compare(engine, tokens, expected):
    count = len(tokens)
    # The last chunks of the ranks' run leave some of them without rows.
    runs = [
        _run(engine, tokens, [0, count]),
        _run(engine, tokens, [*range(0, count, 13), count]),
        _run(engine, tokens, [0, *range(count - 25, count + 1)]),
        _on_ranks(engine, tokens, [0, 17, count - 3, count - 2, count]),
    ]
    error = max(float((run.log_softmax(1) - expected).abs().nan_to_num(torch.inf).max()) for run in runs)
    if error > oracle.TOLERANCE:
        return Result(WRONG, f"off by {error:.1e}")
    if uneven := engine.model.examine(engine.backend):
        return Result(MATCHES, f"{error:.0e}; {', '.join(uneven)}")
    if not all(torch.equal(run, runs[0]) for run in runs):
        return Result(WRONG, "promises the same bits, and lacks them")
    return Result(SAME_BITS, f"{error:.0e}")


@torch.inference_mode()
def _run(engine, tokens, bounds, peers=None):
    """The logits of this rank's rows, from one step between each two bounds."""
    poison(engine.pool)
    shard, logits = peers.shard if peers else Shard(), []
    for start, stop in itertools.pairwise(bounds):
        own = shard.own(start, stop)
        rows = SequenceRows(own, stop, range(16), start, state=StatePages(0 if start else -1, 0))
        hidden = engine.forward([rows], tokens[list(own)], peers)
        logits += [engine.head.logits(hidden).clone()] if own else []
    return torch.cat(logits)


def _on_ranks(engine, tokens, bounds):
    """Each rank is a thread with its own pool."""
    barrier, sent = threading.Barrier(_RANKS, timeout=60), [None] * _RANKS
    logits = torch.empty(len(tokens), engine.head.vocab_size)

    def run_rank(rank):
        def exchange(own):
            sent[rank] = own
            barrier.wait()
            everyones = list(sent)
            barrier.wait()
            return everyones

        pool = KvPool(engine.pool.layout, engine.pool.pages, engine.pool.page_slots, engine.device.torch, _RANKS)
        peers = SimpleNamespace(
            shard=Shard(rank, _RANKS),
            overlaps=False,
            start_gather=lambda own: partial(torch.stack, exchange(own)),
            all_to_all=lambda parts, _: torch.cat([theirs[rank] for theirs in exchange(parts)]),
        )
        logits[rank::_RANKS] = _run(Engine(engine.backend, engine.model, pool), tokens, bounds, peers)

    with ThreadPoolExecutor(_RANKS) as threads:
        list(threads.map(run_rank, range(_RANKS)))
    return logits
