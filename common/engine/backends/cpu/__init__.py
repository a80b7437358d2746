"""The CPU's back end: C kernels, in which a row's bits depend on that row alone. Sums and KV are float32."""

import ctypes
import logging

import torch

from common.engine.backends.backend import Backend, Limits, Operators, reference_backend
from common.engine.backends.cpu.attention import NativeAttention
from common.engine.backends.cpu.compiler import BuildError, native_library
from common.engine.backends.cpu.delta_rule import NativeDeltaRule
from common.engine.backends.cpu.gemm import NativeGemm
from common.engine.backends.cpu.kernels import Kernels, RecordingDevice
from common.engine.backends.cpu.logits import NativeLogits
from common.engine.backends.cpu.rowwise import NativeRowwise
from common.engine.backends.device import Device
from splitfill.errors import StartupError

logger = logging.getLogger(__name__)


def cpu_backend(needs_same_bits: bool = False) -> Backend:
    try:
        return native_backend(native_library())
    except BuildError as error:
        if needs_same_bits:
            raise StartupError(f"--same-bits needs Splitfill's own CPU kernels. {error}") from None
        logger.warning(
            "Using torch's operators, which are slower and do not give the same bits in every batch. %s", error
        )
        return reference_backend(Device(), torch.float32)


def bfloat16_backend() -> Backend:
    """Its products round their factors to bfloat16."""
    try:
        library = native_library()
    except BuildError as error:
        raise StartupError(f"--dtype bfloat16 needs Splitfill's own CPU kernels. {error}") from None
    if not Kernels(library).has_bfloat16:
        raise StartupError(
            "--dtype is bfloat16, but this CPU has neither AMX nor AVX512_BF16 that its C compiler can use, so it "
            "would be slower than float32. Leave --dtype out."
        )
    return native_backend(library, torch.bfloat16)


def native_backend(library: ctypes.CDLL, products: torch.dtype = torch.float32) -> Backend:
    kernels = Kernels(library)
    device = RecordingDevice(kernels)
    gemm = NativeGemm(device, kernels, products)
    attention, logits = NativeAttention(device, kernels, gemm), NativeLogits(device, kernels)
    ops = Operators(torch.float32, gemm, NativeRowwise(kernels), attention, logits, NativeDeltaRule(kernels))
    return Backend(device, ops, Limits())
