"""The CPU's kernels. All arithmetic is float32."""

from common.engine.kernels.cpu.compiler import native_library
from common.engine.kernels.cpu.native import NativeKernels
from common.engine.kernels.cpu.portable import PortableKernels
from common.engine.kernels.plain import Kernels


def cpu_kernels(few_rows: bool) -> Kernels:
    """`few_rows`: steps are bound by reading the weights, as in decode, not by arithmetic."""
    library = native_library()
    return NativeKernels(few_rows, library) if library else PortableKernels(few_rows)
