"""Builds a checkpoint's model on `meta`, checks every tensor against it, and only then gives it memory and weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend, Operators
from common.engine.loading.family import family_of
from common.engine.loading.implied import random_tensor, stored_formats
from common.engine.loading.matching import check_tensors, has_own_head, match_tensors, require_tensors, unmatched
from common.engine.loading.schemes import read_scheme
from common.engine.loading.stored import StoredTensor
from common.engine.loading.tensors import open_tensors
from common.engine.loading.version import checksum
from common.engine.models.base import Model
from common.protocol.messages import VERSIONS, weight_version
from splitfill.errors import StartupError
from splitfill.settings import Settings

logger = logging.getLogger(__name__)

_ALONE = Shard()


def load_model(
    checkpoint: Checkpoint, backend: Backend, settings: Settings, shard: Shard = _ALONE, role: str = ""
) -> Model:
    """`shard` is the worker's place in its group. Its `role` decides how much of an MTP layer it holds."""
    model = _build_and_fill(checkpoint, backend, settings, shard, role)
    if widened := [path for path, module in model.matrices if module.multiplied_out]:
        logger.warning(
            "%d matrices, such as %s, are multiplied out and take the memory of unquantised ones. "
            "docs/quantisation.md lists the causes.",
            len(widened),
            widened[0],
        )
    if batch_variant := model.examine(backend):
        cause = f"transformers' layers use torch's {', '.join(batch_variant)}, whose rounding depends on the batch"
        if settings.same_bits:
            raise StartupError(f"--same-bits cannot be kept for {checkpoint.name}: {cause}. Leave it out.")
        logger.warning("%s does not give the same bits in every batch: %s.", checkpoint.name, cause)
    return model


def _build_and_fill(checkpoint: Checkpoint, backend: Backend, settings: Settings, shard: Shard, role: str) -> Model:
    model = build_model(checkpoint, backend.ops, settings, shard, role)
    model.check_head_dim(backend)
    if settings.same_bits and backend.device.is_card and model.has_wide_products:
        raise StartupError(
            f"--same-bits cannot be kept for {checkpoint.name} on a GPU: it has float32 products, such as those that "
            "choose experts, whose rounding depends on the batch. Leave it out, or use --device cpu."
        )
    try:
        if settings.random_weights:
            return _random_weights(model, checkpoint, backend.device.torch)
        with checkpoint.files.unchanged():
            tensors = open_tensors(checkpoint.files.weights)
            if model.mtp and (fault := _fault_of_mtp(model, tensors)):
                _do_without_mtp(checkpoint, settings, fault)
                role = ""  # which builds the model without that layer
                model = build_model(checkpoint, backend.ops, settings, shard, role)
            # As in transformers, a head in the files overrides tie_word_embeddings.
            if model.config.tied and has_own_head(model, match_tensors(model, tensors)[0]):
                model = build_model(checkpoint, backend.ops, settings, shard, role, untie=True)
            return _read_weights(model, tensors, backend.device.torch, shard)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights of {checkpoint.name} do not fit this worker's share of {backend.device.torch}. Free some "
            "memory, or see `splitfill plan`: --shard-weights divides them, and --decode 0 is enough for scoring."
        ) from None


def build_model(
    checkpoint: Checkpoint, ops: Operators, settings: Settings, shard: Shard, role: str = "", untie: bool = False
) -> Model:
    """On `meta`."""
    family = family_of(checkpoint, settings)
    config = replace(family.read_config(checkpoint.config, settings), scheme=read_scheme(checkpoint.quantization))
    model = family(ops, replace(config, tied=False) if untie else config)
    if role and settings.decode and settings.speculate in ("auto", "mtp"):
        model.add_mtp(ops)
        names = checkpoint.files.indexed_tensors if model.mtp else None
        if not model.mtp or (names and not any(map(model.only_drafts, names))):
            _do_without_mtp(checkpoint, settings, "docs/speculation.md lists the checkpoints that have one.")
            model = family(ops, model.config) if model.mtp else model
    if settings.shard_weights and shard.ranks > 1:
        model.keep_share(shard)
    if model.mtp and role == "prefill":
        model.experts[-1].keep_none()  # prefill only stores the MTP layer's KV
    return model


def _read_weights(model: Model, tensors: Mapping[str, StoredTensor], device: torch.device, shard: Shard) -> Model:
    taken, stored = check_tensors(model, tensors)
    model.sources.note_spare(unmatched(model, tensors, taken))
    model.allocate(device, stored)
    replicated = 0  # the checksum of the tensors that every rank holds
    for tensor in taken:  # the checksum comes just before the load, so that the disk reads a tensor once
        halves = model.pairing.halves(tensor.name, tensors)
        source, *others = (source for source, _ in model.sources.match(tensor.name, tensor))
        if model.only_drafts(source.name):
            pass  # the version must not depend on --speculate
        elif not source.name.startswith(model.divided_paths):
            replicated += checksum(halves, _ALONE)
        elif others or source.share:  # the ranks divide this tensor
            model.version_share += checksum(halves, shard)
        elif source.write:  # an expert that this rank alone holds
            model.version_share += checksum(halves, _ALONE)
        model.load(tensor.name, tensor)
    model.version, model.version_share = weight_version([replicated]), model.version_share % VERSIONS
    return model


def _random_weights(model: Model, checkpoint: Checkpoint, device: torch.device) -> Model:
    model.allocate(device, formats := stored_formats(model, checkpoint))
    for name, (source, *_) in model.sources.by_name.items():
        model.load(name, random_tensor(name, source.shape, formats[name], device))
    model.version = "random"
    return model


def _fault_of_mtp(model: Model, tensors: Mapping[str, StoredTensor]) -> str:
    """Checkpoints that were trained or quantised further often lose the layer, or a part of it."""
    if not (own := {name: tensor for name, tensor in tensors.items() if model.only_drafts(name)}):
        return f"Its files lack {model.mtp_path}, which transformers leaves out when it saves a model."
    try:
        require_tensors(filter(model.only_drafts, model.sources.by_name), match_tensors(model, own)[1])
    except StartupError as error:
        logger.warning("The layer for multi-token prediction cannot be used. %s", error)
        return str(error)
    return ""


def _do_without_mtp(checkpoint: Checkpoint, settings: Settings, cause: str) -> None:
    if settings.speculate == "mtp":
        raise StartupError(
            f"--speculate mtp needs a layer for multi-token prediction, and {checkpoint.name} has none that can be "
            f"used. {cause} Use --speculate auto, which then drafts from the context."
        )
