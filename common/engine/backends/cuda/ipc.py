"""CUDA IPC through the driver. torch's own sharing takes file names and offsets from its peer on trust."""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

import torch
from torch import Tensor

_HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * _HANDLE_BYTES),)


class Driver:
    """Make it on a thread that has used the card. Then any thread may call it. Failures raise OSError."""

    def __init__(self) -> None:
        self._library, self._context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self._check("cuCtxGetCurrent", byref(self._context))

    def call(self, name: str, *arguments: object) -> None:
        self._check("cuCtxSetCurrent", self._context)
        self._check(name, *arguments)

    def allocation(self, address: int) -> range:
        base, size = c_uint64(), c_size_t()
        self.call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
        return range(base.value, base.value + size.value)

    def export(self, tensor: Tensor) -> bytes:
        """The driver shares whole allocations, so the tensor's offset in its own follows the handle."""
        base, handle = self.allocation(tensor.data_ptr()).start, _Handle()
        self.call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
        return bytes(handle) + (tensor.data_ptr() - base).to_bytes(8, "little")

    def map(self, exported: bytes) -> "MappedMemory":
        return MappedMemory(self, exported)

    def _check(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} failed with CUDA error {status}")


class MappedMemory:
    def __init__(self, driver: Driver, exported: bytes) -> None:
        if len(exported) != _HANDLE_BYTES + 8:
            raise OSError(f"{len(exported)} bytes are no CUDA IPC handle")
        self._driver, self._base = driver, c_uint64()
        handle = _Handle.from_buffer_copy(exported)
        driver.call("cuIpcOpenMemHandle_v2", byref(self._base), handle, c_uint(_LAZY_ENABLE_PEER_ACCESS))
        # The size comes from the driver, since the peer could misstate it.
        self._addresses = driver.allocation(self._base.value)[int.from_bytes(exported[_HANDLE_BYTES:], "little") :]
        self.nbytes = len(self._addresses)

    def copy_to(self, target: Tensor, offset: int) -> None:
        stream = c_void_p(torch.cuda.current_stream(target.device).cuda_stream)
        source = c_uint64(self._addresses[offset])
        self._driver.call("cuMemcpyAsync", c_uint64(target.data_ptr()), source, c_size_t(target.nbytes), stream)

    def close(self) -> None:
        self._driver.call("cuIpcCloseMemHandle", self._base)
