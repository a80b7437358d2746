"""Rotary position embeddings, and the ways checkpoints stretch them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.engine.backends.backend import Operators
from common.engine.backends.formats import Format
from common.engine.layers.base import Loadable
from common.engine.step import Step
from splitfill.errors import StartupError


@dataclass(frozen=True, eq=False)
class RopeConfig:
    frequencies: tuple[float, ...]
    magnitude: float
    # What DeepSeek multiplies attention's scores by, on top of the magnitude of the rotary part.
    softmax_factor: float


class Rope(Loadable):
    def __init__(self, ops: Operators, config: RopeConfig) -> None:
        super().__init__()
        self._rowwise, self._config = ops.rowwise, config
        self._frequencies = torch.tensor(config.frequencies)

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, Format]) -> None:
        self._frequencies = self._frequencies.to(device)

    def forward(self, step: Step) -> Tensor:
        if self._config not in step.rotations:
            step.rotations[self._config] = self.at(step.positions)
        return step.rotations[self._config]

    def at(self, positions: Tensor) -> Tensor:
        return self._rowwise.cos_sin(positions, self._frequencies, self._config.magnitude)


def read_rope(settings: Mapping[str, Any], dim: int, max_positions: int, partial: bool = False) -> RopeConfig:
    """`settings` are `rope_parameters`, as transformers completes them. `partial`: the family turns part of a head."""
    theta, kind = settings["rope_theta"], settings.get("rope_type", "default")
    turning = settings.get("partial_rotary_factor", 1.0)
    if turning != 1 and kind != "proportional":
        if not partial:
            raise StartupError(
                f"config.json sets partial_rotary_factor with RoPE of type {kind!r}, but in this family only "
                "proportional RoPE can turn part of a head. Choose another checkpoint."
            )
        dim = int(dim * turning)
    trained_len = settings.get("original_max_position_embeddings", max_positions)
    factor = settings.get("factor") or (max_positions / trained_len if kind in ("yarn", "longrope") else 1.0)
    # In float32 as in training: at long contexts the rounding of the angles shows in the scores.
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    magnitude = 1.0
    # `kept` is the share of each frequency that is not slowed down by `factor`.
    if kind in ("default", "dynamic"):  # dynamic scaling starts beyond the longest context that we serve
        kept = torch.ones_like(frequencies)
    elif kind == "linear":
        kept = torch.zeros_like(frequencies)
    elif kind == "proportional":  # the slowest pairs do not turn at all
        kept = torch.zeros_like(frequencies)
        frequencies[int(turning * dim // 2) :] = 0
    elif kind == "llama3":
        turns = trained_len * frequencies / (2 * math.pi)
        kept = _ramp(turns, settings["low_freq_factor"], settings["high_freq_factor"])
    elif kind == "yarn":
        kept = _yarn_kept(settings, dim, theta, trained_len)
        magnitude = settings.get("attention_factor") or _yarn_magnitude(settings, factor)
    elif kind == "longrope":  # served up to its trained length, where the short factors apply
        kept = torch.ones_like(frequencies)
        frequencies = frequencies / torch.tensor(settings["short_factor"])
        magnitude = settings.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained_len))
    else:
        raise StartupError(
            f"config.json asks for RoPE of type {kind!r}; supported are linear, dynamic, llama3, yarn, "
            "longrope and proportional."
        )
    frequencies = frequencies * kept + frequencies / factor * (1 - kept)
    growth = 0 if kind == "default" else 0.1 * math.log(max(factor, 1))
    softmax_factor = (1 + growth * (settings.get("mscale_all_dim") or 0)) ** 2
    return RopeConfig(tuple(frequencies.tolist()), magnitude, softmax_factor)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / max(high - low, 1e-3)).clamp(0, 1)


def _yarn_kept(settings: Mapping[str, Any], dim: int, theta: float, trained_len: int) -> Tensor:
    # The pairs that turn this many times over the trained length.
    fast, slow = (
        dim / 2 * math.log(trained_len / (2 * math.pi * turns), theta)
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return 1 - _ramp(torch.arange(dim // 2), max(fast, 0), min(slow, dim - 1))


def _yarn_magnitude(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth
