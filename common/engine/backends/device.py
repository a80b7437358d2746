"""A device apart from its arithmetic: memory, streams, graphs, and memory that it shares with other processes."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor


class PeerMemory(Protocol):
    """Device memory of another process."""

    nbytes: int

    def copy_to(self, target: Tensor, offset: int) -> None:
        """Launches a copy that fills the target."""

    def close(self) -> None: ...


class Ipc(Protocol):
    """Shares memory with the processes of this machine. Both methods raise OSError if they cannot."""

    def export(self, tensor: Tensor) -> bytes: ...
    def map(self, exported: bytes) -> PeerMemory: ...


class Device:
    """The interface, as the host implements it: all work is over when its call returns."""

    # Names a card among those of all machines.
    card_id = ""
    # The numbers of rows for which a forward pass is worth capturing, in rising order.
    graph_rows: tuple[int, ...] = ()
    ipc: Ipc | None = None

    def __init__(self, torch_device: torch.device | str = "cpu") -> None:
        self.torch = torch.device(torch_device)

    @property
    def is_card(self) -> bool:
        return self.torch.type == "cuda"

    def spare_bytes(self) -> int:
        """What this worker may still allocate."""
        return psutil.virtual_memory().available

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(self.torch)

    def to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy. Calling the result, from any thread, waits for it."""
        return tensor.cpu().numpy

    def fence(self) -> Callable[[], None]:
        """Calling the result, from any thread, waits for all that was launched before."""
        return lambda: None

    def mark(self) -> Any:
        """A timing event, which is reached when all that was launched before is over."""
        return time.perf_counter()

    def seconds_between(self, earlier: Any, later: Any) -> float | None:
        """None if the later mark has not been reached. Any thread may ask."""
        return float(later - earlier)

    def outbound(self) -> AbstractContextManager[None]:
        """A side stream that starts after all work launched so far. Later work does not wait for it."""
        return nullcontext()

    def inbound(self) -> AbstractContextManager[None]:
        """A side stream that starts at once. Later work waits for it."""
        return nullcontext()

    def independent(self) -> AbstractContextManager[None]:
        """A side stream that starts at once, and that no other waits for."""
        return nullcontext()

    def adopt(self, tensor: Tensor) -> Tensor:
        """For a tensor that another stream allocated: keeps its memory until the current one has read it."""
        return tensor

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The result repeats the work on whatever its inputs hold by then. The work may be run here too.

        What it returns is valid until any captured work is next run.
        """
        return work
