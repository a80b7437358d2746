"""How rows reach feed-forward weights that a group has divided, and how the results return to their owners."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from common.engine.backends.device import Device
from common.engine.batch import AdapterRows
from common.group.collectives import Collectives


class RowExchange:
    """For one step, in which each rank owns `counts` rows. Every rank makes every call, with or without rows.

    Nothing is summed on the way. The owner gets the parts, and adds them in an order that no batch changes.
    """

    def __init__(self, peers: Collectives, counts: Sequence[int], device: Device, adapters: AdapterRows) -> None:
        """`adapters` are for all ranks' rows, rank by rank."""
        self._peers, self._counts, self._device = peers, list(counts), device
        self._adapters = adapters

    def through_mlp(self, x: Tensor, own_part: Callable[[Tensor, AdapterRows], Tensor]) -> Tensor:
        """[rows, ranks, width]: what each rank's slice of an MLP makes of this rank's rows."""
        (everyones,) = self._gather(x)
        ranks, parts = len(self._counts), own_part(everyones, self._adapters)
        return self._return(parts, self._counts, [len(x)] * ranks).view(ranks, *x.shape).transpose(0, 1)

    def through_experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        holders: Sequence[range],
        mix: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """[rows, k, width]: the weighted output of each chosen expert. `holders` are each rank's experts.

        A visit is one row at one of its experts. `mix` runs this rank's, as rows that chose one expert each.
        """
        (rank, ranks), per_row, shape = self._peers.shard, topk_ids.shape[1], (*topk_ids.shape, x.shape[1])
        x, topk_ids, topk_weights = self._gather(x, topk_ids, topk_weights)
        # The sizes of the messages depend on the routing, so the host waits for a card here.
        served_by = np.searchsorted([each.stop for each in holders], topk_ids.cpu().numpy().ravel(), "right")
        served, bounds = np.flatnonzero(served_by == rank), per_row * np.cumsum([0, *self._counts])
        own = served_by[bounds[rank] : bounds[rank + 1]]
        visits = self._device.to_device(served)
        outputs = mix(
            x[visits // per_row], topk_ids.view(-1, 1)[visits] - holders[rank].start, topk_weights.view(-1, 1)[visits]
        )
        sent, received = np.diff(np.searchsorted(served, bounds)), np.bincount(own, minlength=ranks)
        places = self._device.to_device(np.argsort(np.argsort(own, kind="stable")))
        return self._return(outputs, sent.tolist(), received.tolist())[places].view(shape)

    def _gather(self, *tensors: Tensor) -> list[Tensor]:
        """All ranks' rows of each tensor, rank by rank. They travel as one message."""
        widths = [each.shape[1] * each.itemsize for each in tensors]
        own = tensors[0].new_empty((max(self._counts), sum(widths)), dtype=torch.uint8)
        if rows := len(tensors[0]):
            torch.cat([_as(torch.uint8, each) for each in tensors], 1, out=own[:rows])
        ranks = zip(self._peers.all_gather(own), self._counts, strict=True)
        columns = zip(*(torch.split(padded[:count], widths, 1) for padded, count in ranks), strict=True)
        return [_as(each.dtype, torch.cat(parts)) for each, parts in zip(tensors, columns, strict=True)]

    def _return(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        width = rows.shape[1]
        parts = [part.flatten() for part in torch.split(rows, sent)]
        return self._peers.all_to_all(parts, [count * width for count in received]).view(-1, width)


def _as(dtype: torch.dtype, rows: Tensor) -> Tensor:
    return rows.reshape(-1).contiguous().view(dtype).view(len(rows), -1)
