"""Engines outside any service."""

import torch

from common.cache.pages import StatePages
from common.engine.backends.backend import reference_backend
from common.engine.backends.device import Device
from common.engine.batch import SequenceRows
from decode_worker.engine import open_decode
from prefill_worker.engine import open_prefill
from splitfill.settings import Assignment, Settings

REFERENCE = reference_backend(Device(), torch.float32)


def _assignment(model, flags):
    return Assignment(Settings(str(model), **{"device": "cpu", "kv_tokens": 4096} | flags), "")


def prefill_parts(model, **flags):
    return open_prefill(_assignment(model, flags))


def decode_parts(model, **flags):
    return open_decode(_assignment(model, flags))


@torch.inference_mode()
def logits_of(engine, tokens):
    """Of a whole prompt, in the pool's first pages."""
    rows = SequenceRows(range(len(tokens)), len(tokens), range(len(tokens)), state=StatePages(target=0))
    return engine.head.logits(engine.forward([rows], torch.tensor(tokens))).clone()


def poison(pool):
    """Fills every slot with NaN."""
    for stored in pool.stacks:
        stored.fill_(-1)
