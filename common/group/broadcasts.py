"""Takes part in a trainer's torch.distributed group, and passes on to a router what rank 0 broadcasts there."""

import asyncio
from datetime import timedelta
from typing import Any

import grpc
import torch
import torch.distributed as dist
from torch import Tensor

from common.group.rendezvous import own_address_towards
from common.protocol.messages import FRAME_BYTES
from splitfill._internal import cluster_pb2 as pb
from splitfill._internal.cluster_pb2_grpc import BroadcastsServicer

# For all to meet, and for each tensor.
_TIMEOUT = timedelta(minutes=5)
_MOST_GROUPS = 16


class BroadcastReceiver(BroadcastsServicer):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: dict[str, tuple[Any, torch.device]] = {}

    async def Join(self, request: pb.TrainerGroup, context: Any) -> pb.Verdict:
        if request.backend == "nccl" and self._device.type != "cuda":
            return pb.Verdict(refusal="The backend nccl needs a card, and the workers run on the CPU. Use gloo.")
        if len(self._groups) >= _MOST_GROUPS:
            return pb.Verdict(refusal=f"The server is in {_MOST_GROUPS} groups. Destroy one first.")
        try:
            self._groups[request.name] = await asyncio.to_thread(self._meet, request)
        except (RuntimeError, OSError, ValueError) as error:
            where, cause = f"{request.host} port {request.port}", _first_line(error)
            return pb.Verdict(
                refusal=f"The group at {where} did not meet: {cause}. The whole cluster is one rank of world_size."
            )
        return pb.Verdict()

    async def Leave(self, request: pb.TrainerGroup, context: Any) -> pb.Verdict:
        await asyncio.to_thread(self._leave, request.name)
        return pb.Verdict()

    async def Receive(self, request: pb.Bucket, context: Any) -> None:  # type: ignore[override]
        if request.group not in self._groups:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such group")
        whole = False
        try:
            for header in request.tensors:
                data = await asyncio.to_thread(_receive, *self._groups[request.group], header)
                for piece in data.split(FRAME_BYTES):
                    await context.write(pb.BundlePiece(data=piece.numpy().tobytes()))
            whole = True
        except RuntimeError as error:
            await context.abort(grpc.StatusCode.ABORTED, _first_line(error))
        finally:
            if not whole:  # the trainer's next tensor would be taken for another
                await asyncio.to_thread(self._leave, request.group)

    def _meet(self, group: pb.TrainerGroup) -> tuple[Any, torch.device]:
        """The prefixes are those of a group that torch makes beside the default one, as trainers do."""
        device = self._device if group.backend == "nccl" else torch.device("cpu")
        store: dist.Store = dist.TCPStore(group.host, group.port, group.world_size, timeout=_TIMEOUT)
        for prefix in (group.name, f"{group.name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if group.backend == "nccl":
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            return dist.ProcessGroupNCCL(store, group.rank, group.world_size, options), device
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()  # the interface that reaches the worker's other ranks may not reach the trainer
        options._timeout = _TIMEOUT
        options._devices = [gloo.create_device(hostname=own_address_towards(group.host, group.port))]
        return gloo(store, group.rank, group.world_size, options), device

    def _leave(self, name: str) -> None:
        if member := self._groups.pop(name, None):
            member[0].abort()


def _receive(group: Any, device: torch.device, header: pb.TensorHeader) -> Tensor:
    """Its bytes."""
    tensor = torch.empty(tuple(header.shape), dtype=getattr(torch, header.dtype), device=device)
    options = dist.BroadcastOptions()
    options.rootRank = 0
    group.broadcast([tensor], options).wait()
    return tensor.view(-1).view(torch.uint8).cpu()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
