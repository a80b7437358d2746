"""Calls the kernels in c/. It can record a forward pass, which C then replays without Python, like a CUDA graph."""

import ctypes
import struct
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.engine.backends.device import Device

# Torch functions that neither read nor write a tensor's elements.
_METADATA = {"__get__", "__len__", "data_ptr", "stride", "view"}
# Longer work gains nothing from a replay, which would hide its progress from the watchdog.
_LONGEST_REPLAY_S = 1.0


class _Recording(TorchFunctionMode):
    """The calls of kernels, as c/replay.c reads them. It is not `whole` if torch did some of the work."""

    def __init__(self) -> None:
        self.calls, self.whole = bytearray(), True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.whole &= func.__name__ in _METADATA or (func.__name__ == "contiguous" and result is args[0])
        return result


class Kernels:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.use_threads(ctypes.c_long(torch.get_num_threads()))
        self.has_amx = bool(library.has_amx())
        self.has_bfloat16 = self.has_amx or bool(library.has_bfloat16_dot())
        self._recording: _Recording | None = None
        # The activations of all recordings, by size, while no tensor uses them. They are never freed.
        self._buffers: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def call(self, name: str, *words: Tensor | int | None, reals: Sequence[float] = ()) -> None:
        """The arguments are the fields of the kernel's struct. Tensors must be contiguous, or come with strides."""
        values = [word.data_ptr() if isinstance(word, Tensor) else word or 0 for word in words]
        kernel, arguments = getattr(self._library, name), struct.pack(f"{len(words)}q{len(reals)}d", *values, *reals)
        if self._recording:
            address = ctypes.cast(kernel, ctypes.c_void_p).value
            self._recording.calls += struct.pack("Pq", address, len(arguments) // 8) + arguments
        kernel(arguments)

    def empty(self, rows: int, width: int) -> Tensor:
        """For a kernel's output."""
        if not (self._recording and self._recording.whole):
            return torch.empty(rows, width)
        free = self._buffers[size := 1 << (rows * width - 1).bit_length()]
        buffer = free.pop() if free else np.empty(size + 16, np.float32)
        used = buffer[-buffer.ctypes.data % 64 // 4 :][: rows * width].reshape(rows, width)
        weakref.finalize(used, free.append, buffer)
        return torch.from_numpy(used)

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs the work. Gives its result, and the fastest way to run it again."""
        self._recording = recording = _Recording()
        start_s = time.thread_time()
        try:
            with recording:
                result = work()
        finally:
            self._recording = None
        calls = bytes(recording.calls)

        def replay() -> Tensor:
            self._library.replay(calls, ctypes.c_long(len(calls)))
            return result

        return result, replay if recording.whole and time.thread_time() - start_s < _LONGEST_REPLAY_S else work


class RecordingDevice(Device):
    # With more rows, Python's share of a step is small.
    graph_rows = tuple(range(1, 33))

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records at the first run, since most sizes may never come."""
        replay: Callable[[], Tensor] | None = None

        def run() -> Tensor:
            nonlocal replay
            if replay:
                return replay()
            result, replay = self._kernels.record(work)
            return result

        return run
