"""A real card: pinned copies, side streams, graphs and memory shared with other processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.kernels.cuda.fused import TritonKernels
from common.engine.kernels.cuda.ipc import Driver, MappedMemory
from common.engine.kernels.cuda.tiling import Chip
from common.engine.kernels.plain import PeerMemory


class CudaKernels(TritonKernels):
    """Make it on the thread that will run the model. No method waits for the card, except `capture`."""

    shares_memory = True

    def __init__(self, card: int, dtype: torch.dtype, same_bits: bool) -> None:
        torch.cuda.set_device(card)
        properties = torch.cuda.get_device_properties(card)
        chip = Chip(properties.major == 9, properties.multi_processor_count)
        super().__init__(torch.device("cuda", card), dtype, chip)
        self.card_id = str(properties.uuid)
        self._outbound, self._inbound, self._capturing = (torch.cuda.Stream(self.device) for _ in range(3))
        self._graph_memory = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self.device)  # binds this thread to the card's context
        self._driver = Driver()
        if same_bits:
            # cuBLAS rows depend on the batch through split-K, which only cuBLASLt can be told to leave out.
            torch.backends.cuda.preferred_blas_library("cublaslt")
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        # torch keeps pinned memory from reuse until the copies that name it are over.
        pinned = torch.empty(array.shape, dtype=torch.from_numpy(np.empty(0, array.dtype)).dtype, pin_memory=True)
        pinned.numpy()[...] = array
        return pinned.to(self.device, non_blocking=True)

    def to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        array, wait = pinned.numpy(), self.fence()

        def result() -> NDArray[Any]:
            wait()
            return array

        return result

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))

        def wait() -> None:
            with torch.cuda.device(self.device):  # or another thread would open a context on card 0
                event.synchronize()

        return wait

    @contextmanager
    def outbound(self) -> Iterator[None]:
        self._outbound.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.device(self.device), torch.cuda.stream(self._outbound):
            yield

    @contextmanager
    def inbound(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            with torch.cuda.stream(self._inbound):
                yield
            torch.cuda.current_stream().wait_stream(self._inbound)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # A first run compiles the kernels and gives cuBLAS its workspace for this stream; a capture can do neither.
        self._capturing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capturing):
            work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, self._capturing, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def export_memory(self, tensor: Tensor) -> bytes:
        return self._driver.export(tensor)

    def import_memory(self, exported: bytes) -> PeerMemory:
        return MappedMemory(self._driver, exported)
