"""Tile shapes. They never depend on the batch, so neither do a prompt's bits."""

from typing import NamedTuple

import torch


class Chip(NamedTuple):
    # Hopper gets wider tiles in the head, and deeper ones in attention. Other chips keep within 99 KiB, as Ada must.
    hopper: bool
    multiprocessors: int


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def block_for(size: int) -> int:
    """A power of two, and at least 16: tl.dot takes nothing narrower."""
    return max(16, 1 << (size - 1).bit_length())


def attention_tiling(chip: Chip, dtype: torch.dtype, dim: int) -> Tiling:
    """Rows are pairs of a query and a head; columns are keys."""
    if dim > 256:
        return Tiling(16, 16, 8, 1) if dtype == torch.float32 else Tiling(32, 16, 8, 2)
    if dtype == torch.float32:
        return Tiling(32, 16, 8, 2)
    if dim > 128:
        return Tiling(64, 32, 8, 2)
    # Reading the page table takes stages of its own. With three, K and V are not fetched ahead.
    return Tiling(128, 64, 8, 5 if chip.hopper else 3)


def latent_tiling(dtype: torch.dtype) -> Tiling:
    """Rows are heads; columns are keys."""
    return Tiling(16, 16, 8, 1) if dtype == torch.float32 else Tiling(32, 16, 8, 2)


def expert_tiling(dtype: torch.dtype) -> Tiling:
    """Rows are tokens; columns are outputs."""
    return Tiling(32, 64, 8, 2) if dtype == torch.float32 else Tiling(64, 128, 8, 3)


def head_tiling(chip: Chip, dtype: torch.dtype) -> Tiling:
    """Rows are tokens; columns are ids."""
    if dtype == torch.float32:
        return Tiling(32, 64, 8, 2)
    return Tiling(128, 256 if chip.hopper else 128, 8, 3)
