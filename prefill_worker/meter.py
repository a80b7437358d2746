"""Where a rank's time goes, and how many bytes it moves."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor

from common.engine.engine import Engine
from common.group.collectives import Collectives
from splitfill._internal import cluster_pb2 as pb

Phase = Literal["compute_s", "exchange_s", "head_s", "shipping_s"]


class Meter:
    """The model thread times its phases, and the event loop reads them. A card is timed by events, never waited for."""

    def __init__(self, engine: Engine) -> None:
        self._device = engine.device
        self._totals: dict[str, Any] = dict.fromkeys(pb.RankWork.DESCRIPTOR.fields_by_name, 0)
        self._totals["pool_bytes"] = engine.pool.nbytes
        self._phase: Phase | None = None
        self._since: Any = None
        self._spans: deque[tuple[Phase, Any, Any]] = deque()

    def count(self, name: Literal["stored_bytes", "gathered_bytes", "shipped_bytes"], size_bytes: int) -> None:
        self._totals[name] += size_bytes

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """The time of a phase within another counts for the inner one alone."""
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def read(self) -> pb.RankWork:
        while self._spans and (seconds := self._device.seconds_between(*self._spans[0][1:])) is not None:
            self._totals[self._spans.popleft()[0]] += seconds
        return pb.RankWork(**self._totals)

    def _switch(self, phase: Phase | None) -> Phase | None:
        before, now = self._phase, self._device.mark()
        if before:
            self._spans.append((before, self._since, now))
        self._phase, self._since = phase, now
        return before


class MeteredCollectives(Collectives):
    """Counts the time that the layers wait for a gather, whether for the network or for a slower rank."""

    def __init__(self, inner: Collectives, meter: Meter) -> None:
        self.shard, self.overlaps = inner.shard, inner.overlaps
        self._inner, self._meter = inner, meter

    def start_gather(self, own: Tensor) -> Callable[[], Tensor]:
        self._meter.count("gathered_bytes", (self.shard.ranks - 1) * own.nbytes)
        with self._meter.timing("exchange_s"):
            finish = self._inner.start_gather(own)
        return self._meter.timing("exchange_s")(finish)

    def all_to_all(self, parts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        self._meter.count("gathered_bytes", (sum(sizes) - sizes[self.shard.rank]) * parts[0].itemsize)
        with self._meter.timing("exchange_s"):
            return self._inner.all_to_all(parts, sizes)
