"""Builds a checkpoint's model on `meta`, checks every tensor against it, and only then gives it memory and weights."""

import logging
from collections import defaultdict
from dataclasses import replace

import torch

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend, Operators
from common.engine.loading.family import family_of
from common.engine.loading.tensors import TensorFiles, random_tensor
from common.engine.models.base import Model
from splitfill.errors import StartupError
from splitfill.settings import Settings

logger = logging.getLogger(__name__)

_ALONE = Shard()


def load_model(checkpoint: Checkpoint, backend: Backend, settings: Settings, shard: Shard = _ALONE) -> Model:
    """`shard` is the worker's place in its group."""
    model = _with_weights(checkpoint, backend, settings, shard)
    if uneven := model.examine(backend):
        cause = f"transformers' layers use torch's {', '.join(uneven)}, whose rounding depends on the batch"
        if settings.same_bits:
            raise StartupError(f"--same-bits cannot be kept for {checkpoint.name}: {cause}. Leave it out.")
        logger.warning("%s does not give the same bits in every batch: %s.", checkpoint.name, cause)
    return model


def build_model(checkpoint: Checkpoint, ops: Operators, settings: Settings, shard: Shard, untie: bool = False) -> Model:
    """On `meta`."""
    family = family_of(checkpoint, settings)
    config = family.read_config(checkpoint.config, settings)
    model = family(ops, replace(config, tied=False) if untie else config)
    if settings.shard_weights and shard.ranks > 1:
        model.keep_share(shard)
    return model


def _with_weights(checkpoint: Checkpoint, backend: Backend, settings: Settings, shard: Shard) -> Model:
    model = build_model(checkpoint, backend.ops, settings, shard)
    model.check_head_dim(backend)
    if settings.same_bits and backend.device.is_card and model.has_wide_products:
        raise StartupError(
            f"--same-bits cannot be kept for {checkpoint.name} on a GPU: it has float32 products, such as those that "
            "choose experts, whose rounding depends on the batch. Leave it out, or use --device cpu."
        )
    try:
        if settings.random_weights:
            return _draw_weights(model, backend.device.torch)
        with checkpoint.files.unchanged():
            files = TensorFiles(checkpoint.files.weights, checkpoint.quantization, backend.device.torch)
            if model.config.tied and _has_own_head(files, model):  # as in transformers, the file wins
                model = build_model(checkpoint, backend.ops, settings, shard, untie=True)
            model.version = checkpoint.files.weight_version()
            return _read_weights(model, files, backend.device.torch)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights of {checkpoint.name} do not fit this worker's share of {backend.device.torch}. Every worker "
            "holds them whole: free some memory, or start fewer workers (--decode 0 is enough for scoring)."
        ) from None


def _draw_weights(model: Model, device: torch.device) -> Model:
    model.allocate(device, defaultdict(lambda: torch.bfloat16))
    for name, (source, *_) in model.sources.by_name.items():
        model.load(name, random_tensor(name, source.shape, device))
    model.version = "random"
    return model


def _read_weights(model: Model, files: TensorFiles, device: torch.device) -> Model:
    matches = {name: model.sources.match(name, header) for name, header in files.headers()}
    stored = {source.name: part.dtype for parts in matches.values() for source, part in parts}
    if missing := next((name for name in model.sources.by_name if name not in stored), None):
        raise StartupError(f"The checkpoint has no tensor {missing}. Check that config.json belongs to these weights.")
    model.allocate(device, stored)
    for name in filter(matches.get, matches):
        model.load(name, files.read(name))
    return model


def _has_own_head(files: TensorFiles, model: Model) -> bool:
    """Whether the checkpoint has two tensors for the tied embedding, and they differ."""
    names = [
        name
        for name, header in files.headers()
        if any(source.name == model.embedding_name for source, _ in model.sources.match(name, header))
    ]
    return len(names) > 1 and not torch.equal(files.read(names[0]), files.read(names[1]))
