"""What weights take, from config.json alone, and what to do when they do not fit."""

import bisect
import math
from dataclasses import replace
from functools import cache

import psutil
import torch

from common.cache.pages import Shard
from common.checkpoint import Checkpoint
from common.engine.backends.backend import Backend, reference_backend
from common.engine.backends.cuda.sharing import card_share
from common.engine.backends.device import Device
from common.engine.backends.formats import Format
from common.engine.loading.implied import stored_formats
from common.engine.loading.loader import build_model
from common.engine.models.base import Model
from splitfill.errors import StartupError
from splitfill.settings import MOST_RANKS, Assignment, Settings

# Advice leaves a tenth of the memory for steps and KV.
_WEIGHTS_PERCENT = 90
_META = Device("meta")
_PLAN = "`splitfill plan MODEL --cards N --card-memory 141GB` finds a layout."


class Footprint:
    """Builds the real modules on `meta`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, dtype: torch.dtype, on_card: bool = True) -> None:
        """The CPU keeps matrices in the file's type, so there they count 16 bits, which is the least."""
        self._checkpoint, self._settings = checkpoint, replace(settings, shard_weights=True)
        self._ops = reference_backend(_META, dtype if on_card else torch.bfloat16).ops._replace(dtype=dtype)
        self._formats: dict[str, dict[str, Format]] = {}
        self._bytes: dict[tuple[torch.Size, ...], int] = {}
        self.most_bytes = cache(self._most_bytes)

    def model(self, shard: Shard, role: str = "") -> Model:
        """Without a `role` it has no MTP layer, as in a server that only scores."""
        return build_model(self._checkpoint, self._ops, self._settings, shard, role)

    def rank_bytes(self, shard: Shard, role: str = "") -> int:
        model = self.model(shard, role)
        if (shapes := tuple(own.shape for own in model.parameters())) not in self._bytes:
            if model.mtp_path not in self._formats:
                self._formats[model.mtp_path] = stored_formats(model, self._checkpoint)
            model.allocate(_META.torch, self._formats[model.mtp_path])
            self._bytes[shapes] = sum(own.nbytes for own in model.parameters())
        return self._bytes[shapes]

    def _most_bytes(self, shards: int, role: str = "") -> int:
        """No rank has a larger share than the last."""
        return self.rank_bytes(Shard(shards - 1, shards), role)

    def fewest_shards(self, room_bytes: int) -> int | None:
        def fits(shards: int) -> bool:
            return 100 * self.most_bytes(shards, "decode") <= _WEIGHTS_PERCENT * room_bytes

        if not self.model(Shard()).divisible or not fits(MOST_RANKS):
            return None
        return bisect.bisect_left(range(MOST_RANKS), True, 1, key=fits)


def check_weights_fit(assignment: Assignment, role: str, checkpoint: Checkpoint, backend: Backend) -> None:
    """Before any weights are downloaded."""
    settings, on_card = assignment.settings, backend.device.is_card
    footprint = Footprint(checkpoint, settings, backend.ops.dtype, on_card)
    room = backend.device.spare_bytes() if on_card else psutil.virtual_memory().total
    unquantised = 4 * sum(math.prod(own.shape) for own in footprint.model(Shard(), role).parameters())
    if unquantised * assignment.local_count <= room:  # it fits even in float32, so the exact count is not needed
        return
    if on_card:
        sharers = card_share(assignment, torch.cuda.device_count()).sharers
        problem = card_problem(footprint, settings, role, room, sharers)
    else:
        problem = host_problem(footprint, assignment, role, room)
    if problem:
        raise StartupError(f"The weights of {checkpoint.name} {problem}")


def card_problem(footprint: Footprint, settings: Settings, role: str, room: int, sharers: int) -> str | None:
    if (needed := _rank_bytes(footprint, settings, role)) <= room:
        return None
    shared = f" as one of {sharers} workers on it" if sharers > 1 else ""
    problem = f"take {_gb(needed)} in each {role} rank, which has {_gb(room)} of its card{shared}."
    if 100 * needed <= _WEIGHTS_PERCENT * room * sharers:
        return f"{problem} Start no more workers than there are cards; `--decode 0` is enough for scoring. {_PLAN}"
    return f"{problem} {_dividing(footprint, room * sharers, 'cards')}"


def host_problem(footprint: Footprint, assignment: Assignment, role: str, room: int) -> str | None:
    settings, count = assignment.settings, assignment.local_count

    def cluster_bytes(settings: Settings) -> int:
        counts = {"prefill": settings.prefill * settings.cp, "decode": settings.decode * settings.decode_ranks}
        return sum(count * _rank_bytes(footprint, settings, role) for role, count in counts.items() if count)

    all_here = count == settings.worker_processes
    if (needed := cluster_bytes(settings) if all_here else count * _rank_bytes(footprint, settings, role)) <= room:
        return None
    problem = f"take {_gb(needed)} in this machine's {count} worker process(es), but it has {_gb(room)}."
    fewest = Settings(settings.model)
    options = {
        "`--shard-weights`": replace(settings, shard_weights=footprint.model(Shard()).divisible),
        "`--prefill 1 --cp 1 --decode 1 --decode-ranks 1`": fewest,
        "`--prefill 1 --cp 1 --decode 0`, which only scores,": replace(fewest, decode=0),
    }
    for flags, other in options.items() if all_here else ():
        if 100 * cluster_bytes(other) <= _WEIGHTS_PERCENT * room:
            return f"{problem} With {flags} they would take {_gb(cluster_bytes(other))}."
    return f"{problem} {_dividing(footprint, room, 'machines')}"


def _rank_bytes(footprint: Footprint, settings: Settings, role: str) -> int:
    return footprint.most_bytes(
        settings.ranks_of(role) if settings.shard_weights else 1, role if settings.decode else ""
    )


def _dividing(footprint: Footprint, room: int, units: str) -> str:
    if not (shards := footprint.fewest_shards(room)):
        return f"No number of {units} of this size holds them. Use larger ones, or a quantised checkpoint."
    flags = f"With `--shard-weights --cp {shards} --decode-ranks {shards}`" if shards > 1 else "With a worker on each"
    return f"{flags} they would fit {2 * shards} such {units}, or {shards} with `--decode 0`. {_PLAN}"


def _gb(count: int) -> str:
    return f"{max(0, count) / 1e9:,.1f} GB"
