"""How a block-diffusion model makes a block of tokens: its schedule, and the noise of each step."""

import hashlib
import math
import struct
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitfill.errors import StartupError


class Schedule(NamedTuple):
    """But for the first, the names are those of generation_config.json."""

    canvas_length: int
    max_denoising_steps: int = 48
    t_max: float = 0.8
    t_min: float = 0.4
    # A step keeps its most certain draws, while the entropies of all but the last add up to no more than this.
    entropy_bound: float = 0.1
    # A canvas ends early when its best tokens are those of this many steps before,
    stability_threshold: int = 1
    # and its mean entropy is below this.
    confidence_threshold: float = 0.005

    @classmethod
    def read(cls, canvas_length: int, generation_config: dict[str, Any]) -> Self:
        sampler = generation_config.get("sampler_config") or {}
        if not isinstance(sampler, dict) or sampler.get("_cls_name") not in (None, "EntropyBoundSamplerConfig"):
            raise StartupError(
                f"generation_config.json has sampler_config {sampler!r}, but only the entropy-bound sampler is "
                "implemented. Remove the entry to get it."
            )
        given = generation_config | sampler
        values = {name: given[name] for name in cls._field_defaults if given.get(name) is not None}
        for name, value in values.items():
            whole = isinstance(cls._field_defaults[name], int)
            lowest = 1 if name == "max_denoising_steps" else 0
            if not isinstance(value, int if whole else int | float) or not lowest <= value < math.inf:
                kind = "a whole number" if whole else "a number"
                raise StartupError(f"generation_config.json has {name} {value!r}. Give {kind} of at least {lowest}.")
        schedule = cls(canvas_length, **values)
        if schedule.t_max <= schedule.t_min:
            raise StartupError(
                f"generation_config.json has t_max {schedule.t_max} and t_min {schedule.t_min}. Make t_max the larger."
            )
        return schedule

    def temperature(self, step: int) -> float:
        """Steps count from 0."""
        return self.t_max - (self.t_max - self.t_min) * step / self.max_denoising_steps

    def block_start(self, prompt_length: int, position: int) -> int:
        return position - (position - prompt_length) % self.canvas_length


class Noise(NamedTuple):
    # What stands in the canvas, before the step, wherever no draw was kept.
    tokens: NDArray[np.int64]
    # [positions, 2]: the keys of the Gumbel noise with which the step draws.
    keys: NDArray[np.uint32]


def noise(seed: int, choice: int, positions: range, step: int, vocab_size: int) -> Noise:
    """A pure function, so that a canvas that is begun again comes out the same."""
    address = struct.pack("<4q", seed, choice, positions.start, step)
    bits = np.frombuffer(hashlib.shake_128(address).digest(16 * len(positions)), "<u8").reshape(2, -1)
    return Noise((bits[0] % vocab_size).astype(np.int64), bits[1].view("<u4").reshape(-1, 2))
