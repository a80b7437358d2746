"""c/delta_rule.c on tensors."""

from torch import Tensor

from common.engine.backends.cpu.kernels import Kernels
from common.engine.backends.reference.delta_rule import NORM_EPS, DeltaRuleOps, DeltaShape, DeltaWeights, Segments


class NativeDeltaRule(DeltaRuleOps):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def run(self, x: Tensor, shape: DeltaShape, weights: DeltaWeights, states: Tensor, segments: Segments) -> Tensor:
        rows, heads, _ = x.shape
        out = self._kernels.empty(rows, heads * shape.group * shape.value_dim)
        tensors = x.contiguous(), *(weight.contiguous() for weight in weights), states, out, *segments
        sizes = len(segments.starts), heads, *shape, states.stride(0)
        self._kernels.call("delta_rule", *tensors, *sizes, reals=[NORM_EPS])
        return out
