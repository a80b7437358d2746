"""The hyperbolic tangent, which Triton's language lacks."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the quotient cancels, and a soft cap would multiply that error, so a series stands in there."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    fade = tl.exp(-2 * tl.abs(x))
    quotient = (1 - fade) / (1 + fade)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -quotient, quotient))
