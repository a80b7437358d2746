"""Checks a checkpoint's or an update's tensors against a model, before any of them is loaded."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from common.engine.backends.formats import Format
from common.engine.loading.stored import MISMATCH, StoredTensor
from common.engine.models.base import Model
from splitfill.errors import StartupError


def match_tensors(model: Model, tensors: Mapping[str, StoredTensor]) -> tuple[list[StoredTensor], dict[str, Format]]:
    """Reads no values. Gives the tensors that the model takes, and the formats for `Model.allocate`."""
    taken: list[StoredTensor] = []
    stored: dict[str, Format] = {}
    for name, tensor in model.pairing.pair(tensors).items():
        other = next(model.pairing.other_halves(name, tensor.format), None)
        if other and model.sources.matters(name):
            raise StartupError(f"The checkpoint has {name}, but not {other}. Download or quantise it again.")
        if matches := model.sources.match(name, tensor):
            taken.append(tensor)
            stored |= {source.name: part.format for source, part in matches}
    return taken, stored


def check_tensors(model: Model, tensors: Mapping[str, StoredTensor]) -> tuple[list[StoredTensor], dict[str, Format]]:
    """Like `match_tensors`, for a whole checkpoint."""
    taken, stored = match_tensors(model, tensors)
    require_tensors(model.sources.by_name, stored)
    return taken, stored


def require_tensors(names: Iterable[str], stored: Mapping[str, Format]) -> None:
    if missing := next((name for name in names if name not in stored), None):
        raise StartupError(f"The checkpoint has no tensor {missing}. {MISMATCH}")


def unmatched(model: Model, tensors: Mapping[str, StoredTensor], taken: Sequence[StoredTensor]) -> set[str]:
    """The names of the tensors that `match_tensors` has left."""
    return model.pairing.pair(tensors).keys() - {tensor.name for tensor in taken}


def has_own_head(model: Model, taken: Sequence[StoredTensor]) -> bool:
    """Whether the checkpoint has two tensors for the tied embedding, and they differ."""
    both = [
        tensor
        for tensor in taken
        if any(source.name == model.embedding_name for source, _ in model.sources.match(tensor.name, tensor))
    ]
    return len(both) > 1 and not all(
        torch.equal(piece.read(), both[1][first : first + len(piece)].read()) for first, piece in both[0].pieces()
    )
