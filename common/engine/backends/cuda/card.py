"""A real card: pinned copies, side streams, graphs and memory shared with other processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.backends.backend import Backend
from common.engine.backends.cuda.ipc import Driver
from common.engine.backends.cuda.operators import GRAPH_ROWS, triton_backend
from common.engine.backends.cuda.sharing import CardShare, free_before_siblings
from common.engine.backends.cuda.tiling import Chip
from common.engine.backends.device import Device


def open_card(share: CardShare, dtype: torch.dtype, same_bits: bool) -> Backend:
    """Call on the thread that will run the model, before anything is allocated."""
    if same_bits:
        # cuBLAS rows depend on the batch through split-K, which only cuBLASLt can be told to leave out.
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    card, properties = Card(share), torch.cuda.get_device_properties(share.card)
    return triton_backend(card, dtype, Chip(properties.major == 9, properties.multi_processor_count), same_bits)


class Card(Device):
    """No method waits for the card, except `capture` and `spare_bytes`."""

    graph_rows = GRAPH_ROWS

    def __init__(self, share: CardShare) -> None:
        torch.cuda.set_device(share.card)
        super().__init__(torch.device("cuda", share.card))
        self.card_id = str(torch.cuda.get_device_properties(share.card).uuid)
        self._outbound, self._inbound, self._independent, self._capturing = (
            torch.cuda.Stream(self.torch) for _ in range(4)
        )
        self._graph_memory = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self.torch)  # binds this thread to the card's context
        self.ipc = Driver()
        free_bytes, total_bytes = torch.cuda.mem_get_info(share.card)
        self._allowed_bytes = share.allowed_bytes(free_bytes)
        if share.sharers > 1:
            self._allowed_bytes = share.allowed_bytes(free_before_siblings(self.card_id, lambda: free_bytes))
            # At this limit torch gives up its cached blocks, instead of growing into a neighbour's share.
            torch.cuda.set_per_process_memory_fraction(max(self._allowed_bytes, 0) / total_bytes, share.card)

    def spare_bytes(self) -> int:
        torch.cuda.empty_cache()  # what loading the weights left behind
        unused_bytes = self._allowed_bytes - torch.cuda.memory_reserved(self.torch)
        return min(unused_bytes, torch.cuda.mem_get_info(self.torch)[0])

    def to_device(self, array: NDArray[Any]) -> Tensor:
        # torch keeps pinned memory from reuse until the copies that name it are over.
        pinned = torch.empty(array.shape, dtype=torch.from_numpy(np.empty(0, array.dtype)).dtype, pin_memory=True)
        pinned.numpy()[...] = array
        return pinned.to(self.torch, non_blocking=True)

    def to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        array, wait = pinned.numpy(), self.fence()

        def result() -> NDArray[Any]:
            wait()
            return array

        return result

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.torch))

        def wait() -> None:
            with torch.cuda.device(self.torch):  # or another thread would open a context on card 0
                event.synchronize()

        return wait

    def mark(self) -> Any:
        return torch.cuda.current_stream(self.torch).record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, earlier: Any, later: Any) -> float | None:
        with torch.cuda.device(self.torch):
            return earlier.elapsed_time(later) / 1000 if later.query() else None

    @contextmanager
    def outbound(self) -> Iterator[None]:
        self._outbound.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.device(self.torch), torch.cuda.stream(self._outbound):
            yield

    @contextmanager
    def inbound(self) -> Iterator[None]:
        with torch.cuda.device(self.torch):
            with torch.cuda.stream(self._inbound):
                yield
            torch.cuda.current_stream().wait_stream(self._inbound)

    @contextmanager
    def independent(self) -> Iterator[None]:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._independent):
            yield

    def adopt(self, tensor: Tensor) -> Tensor:
        tensor.record_stream(torch.cuda.current_stream(self.torch))
        return tensor

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A first run compiles the kernels and gives cuBLAS its workspace for this stream; a capture can do neither.
        self._capturing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capturing):
            work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, self._capturing, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
