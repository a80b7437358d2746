"""The gated delta rule, with the short convolution before it. It goes token by token, so a cut changes no bit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6


class Segments(NamedTuple):
    """For each sequence of a step: its rows, the page of the state before them, and the page for the state after.

    A source of -1 is the zero state. Rows come end to end, and no sequence reads or writes another's target.
    """

    starts: Tensor
    stops: Tensor
    sources: Tensor
    targets: Tensor


class DeltaShape(NamedTuple):
    """Of a key head, which serves `group` value heads.

    Its part of a row is a query, a key, the values, and then for each value head a strength and a time step.
    Its state is [group, key_dim, value_dim], and then the convolution's last inputs, [taps - 1, channels].
    """

    group: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def memory_words(self) -> int:
        return self.group * self.key_dim * self.value_dim

    @property
    def words(self) -> int:
        return self.memory_words + (self.taps - 1) * self.channels


class DeltaWeights(NamedTuple):
    """In float32, by key head: [heads, taps, channels], and [heads, group] twice."""

    convolution: Tensor
    log_rate: Tensor
    step_bias: Tensor


class DeltaRuleOps:
    def run(self, x: Tensor, shape: DeltaShape, weights: DeltaWeights, states: Tensor, segments: Segments) -> Tensor:
        """[rows, heads, channels + 2 * group] gives [rows, heads * group * value_dim].

        `states` are [pages, heads, words].
        """
        strength, step = x[..., shape.channels :].float().chunk(2, 2)
        decay = torch.exp(-weights.log_rate.exp() * F.softplus(step + weights.step_bias))
        mixed = _convolve(x[..., : shape.channels], weights.convolution, states[..., shape.memory_words :], segments)
        output = x.new_empty(*x.shape[:2], shape.group, shape.value_dim)
        self._scan(mixed, torch.stack([strength.sigmoid(), decay], 3), shape, states, segments, output)
        return output.flatten(1)

    def _scan(
        self, mixed: Tensor, gates: Tensor, shape: DeltaShape, states: Tensor, segments: Segments, output: Tensor
    ) -> None:
        """`gates` are [rows, heads, group, 2]: how much of the error is written, and how much memory is kept."""
        group, key_dim, value_dim, _ = shape
        queries, keys, values = torch.split(mixed, [key_dim, key_dim, group * value_dim], 2)
        queries, keys = (each * torch.rsqrt(each.square().sum(2, True) + NORM_EPS) for each in (queries, keys))
        memories = torch.unflatten(states[..., : shape.memory_words], 2, shape[:3])
        for start, stop, source, target in torch.stack(segments, 1).tolist():
            memory = memories[source].clone() if source >= 0 else torch.zeros_like(memories[0])
            for row in range(start, stop):
                query, key = queries[row, :, None, :, None], keys[row, :, None, :, None]
                memory *= gates[row, :, :, 1, None, None]
                error = values[row].view(-1, group, value_dim) - (memory * key).sum(2)
                memory += key * (error * gates[row, :, :, :1])[:, :, None]
                output[row] = (memory * query).sum(2) * key_dim**-0.5
            memories[target] = memory


def _convolve(x: Tensor, weights: Tensor, tails: Tensor, segments: Segments) -> Tensor:
    """Each sequence's rows are put behind the inputs that its state has. It reads nothing on the host."""
    rows, kept = torch.arange(len(x), device=x.device), weights.shape[1] - 1
    shifts = kept * torch.arange(len(segments.starts), device=x.device)
    tails, tail = torch.unflatten(tails, 2, (kept, x.shape[2])).transpose(1, 2), torch.arange(kept, device=x.device)
    inputs = tails.new_empty(len(x) + kept * len(shifts), *x.shape[1:])
    before = tails[segments.sources].masked_fill_(segments.sources[:, None, None, None] < 0, 0)
    inputs[(segments.starts + shifts)[:, None] + tail] = before
    firsts = rows + shifts[torch.searchsorted(segments.stops, rows, right=True)]
    inputs[firsts + kept] = x.float()
    tails[segments.targets] = inputs[(segments.stops + shifts)[:, None] + tail]
    mixed = inputs[firsts] * weights[:, 0]
    for tap in range(1, kept + 1):
        mixed += inputs[firsts + tap] * weights[:, tap]
    return F.silu(mixed, inplace=True)
