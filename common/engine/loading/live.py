"""New weights and adapters for an engine that serves. Whatever passes a check here loads."""

from collections.abc import Sequence
from pathlib import Path

import torch

from common.engine.adapters import check_adapter
from common.engine.backends.formats import Format
from common.engine.engine import Engine
from common.engine.loading.matching import has_own_head, match_tensors, unmatched
from common.engine.loading.stored import StoredTensor
from common.engine.loading.tensors import tensor_at
from common.group.updates import LOST_RACE, Coverage
from common.net.bundles import Bundle, Item
from splitfill.errors import StartupError


class LiveEngine:
    """Checks raise StartupError, change nothing, and may run beside a step. Loads run between steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._model = engine, engine.model
        # The tensors that the last update changed, but for the MTP layer's. The next update must cover them all.
        self._changed: set[str] = set()

    def survey(self, items: Sequence[Item]) -> Coverage:
        """Checks names, shapes and types alone. A quantised matrix's other half may be yet to come."""
        pairing, tensors = self._model.pairing, _tensors(Path(), items)
        unpaired = [
            name for name, each in pairing.pair(tensors).items() if any(pairing.other_halves(name, each.format))
        ]
        _, formats = self._match({name: tensor for name, tensor in tensors.items() if name not in unpaired})
        filled = [name for name in formats if not self._model.only_drafts(name)]
        drafts = any(map(self._model.only_drafts, [*formats, *unpaired]))
        return Coverage(filled, len(self._model.scoring_sources), unpaired=unpaired, drafts=drafts)

    def check(self, bundle: Bundle) -> Coverage:
        model, tensors = self._model, _tensors(bundle.path, bundle.index().items)
        taken, formats = self._match(tensors)
        if not formats:
            raise StartupError("The update has none of the model's tensors.")
        if model.config.tied and has_own_head(model, taken):
            raise StartupError("The model's head is its embedding, but the update has different values for the two.")
        self._check_quantised(taken)
        missing = next((name for name in model.scoring_sources if name not in formats), "")
        return Coverage([], len(model.scoring_sources), missing)

    def load(self, bundle: Bundle) -> None:
        engine = self._engine
        taken, formats = match_tensors(self._model, _tensors(bundle.path, bundle.index().items))
        if self._changed - formats.keys():
            raise RuntimeError(LOST_RACE)
        self._changed = {name for name in formats if not self._model.only_drafts(name)}
        retyped = [module.retype(path, engine.device.torch, formats) for path, module in self._model.matrices]
        for tensor in taken:
            self._model.load(tensor.name, tensor)
        if any(retyped):
            engine.bind_weights()
        engine.device.fence()()

    def check_adapter(self, bundle: Bundle) -> None:
        items, config = bundle.index()
        check_adapter(self._model, config, _tensors(bundle.path, items))

    def load_adapter(self, bundle: Bundle) -> None:
        items, config = bundle.index()
        self._engine.load_adapter(bundle.digest, config, _tensors(bundle.path, items))

    def unload_adapter(self, digest: str) -> None:
        self._engine.unload_adapter(digest)

    def _check_quantised(self, taken: Sequence[StoredTensor]) -> None:
        """Finds what would stop a load halfway: a wrong format, or codes and scales that are not finite."""
        model = self._model
        held = {source.name: module.quantised for path, module in model.matrices for source in module.sources(path)}
        transposed = {source.name for path, each in model.matrices if each.transposed for source in each.sources(path)}
        for tensor in taken:
            for source, part in model.sources.match(tensor.name, tensor):
                if source.write and part.ndim > 1 and (format := held.get(source.name)):
                    own = part[source.share].mT if source.name in transposed else part[source.share]
                    for matrix in own if own.ndim == 3 else [own]:
                        for _, piece in matrix.pieces():
                            piece.read_as(format)
                elif source.write and not isinstance(part.format, torch.dtype):  # its scales may not be finite
                    for _, piece in part[source.share].pieces():
                        piece.read()

    def _match(self, tensors: dict[str, StoredTensor]) -> tuple[list[StoredTensor], dict[str, Format]]:
        """Stricter than at start-up: a name that means nothing here is a mistake, unless the checkpoint has such."""
        model = self._model
        taken, formats = match_tensors(model, tensors)
        for name in unmatched(model, tensors, taken):
            if not model.sources.is_spare(name):
                raise StartupError(f"The model has no tensor {name[:200]}. Use the names that its checkpoint has.")
        return taken, formats


def _tensors(path: Path, items: Sequence[Item]) -> dict[str, StoredTensor]:
    return {item.name: tensor_at(path, item.offset, item.name, item.shape, item.dtype) for item in items}
