"""A chain's stages as c/chain.c reads them."""

import ctypes
from collections.abc import Sequence

from common.engine.kernels.cpu.packing import PackedLinear
from common.engine.kernels.plain import Gate, Norm, Stage

_PRODUCT, _GATE, _NORM = range(3)


class NativeStage(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_long),
        ("outputs", ctypes.c_long),
        ("weight", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("eps", ctypes.c_float),
    )


def native_stages(stages: Sequence[Stage], native_gate: Gate) -> ctypes.Array[NativeStage] | None:
    """None unless C has every stage. The result points into the stages' tensors, and does not keep them alive."""
    native: list[NativeStage] = []
    for stage in stages:
        if isinstance(stage, PackedLinear):
            bias = None if stage.bias is None else stage.bias.data_ptr()
            native.append(NativeStage(_PRODUCT, stage.outputs, stage.weight.data_ptr(), bias))
        elif isinstance(stage, Norm):
            native.append(NativeStage(_NORM, len(stage.weight), stage.weight.data_ptr(), None, stage.eps))
        elif stage == native_gate and native:
            native.append(NativeStage(_GATE, native[-1].outputs // 2))
        else:
            return None
    return (NativeStage * len(native))(*native)
