"""Checks a back end's delta rule against its formula, and against itself at any cut."""

import torch
import torch.nn.functional as F

from common.engine.backends.reference.delta_rule import DeltaWeights, Segments

HEADS = 2


def check(backend, shape, length):
    """Returns the outputs and the last states of one sequence, cut in three ways."""
    ops, device = backend.ops, backend.device.torch
    x = torch.randn(length, HEADS, shape.channels + 2 * shape.group).to(device, ops.dtype)
    sizes = (shape.taps, shape.channels), (shape.group,), (shape.group,)
    weights = DeltaWeights(*(torch.randn(HEADS, *size, device=device) for size in sizes))
    weights.log_rate.sub_(3)[0, 0] = 5  # one head forgets at once
    # A rank may have fewer heads than a page has room for.
    states = torch.full((5, HEADS + 1, shape.words), torch.nan, device=device)[:, :HEADS]

    def run(rows, *segments):
        return ops.delta_rule.run(
            rows, shape, weights, states, Segments(*torch.tensor(segments, device=device).T.contiguous())
        )

    whole = run(x, (0, length, -1, 0))
    tolerance = max(2 * torch.finfo(ops.dtype).eps, 2e-5)
    torch.testing.assert_close(whole.float(), _expected(x.float(), shape, weights), atol=tolerance, rtol=tolerance)
    cut = length - 2
    both = run(torch.cat([x[:1], x[:cut]]), (0, 1, -1, 1), (1, 1 + cut, -1, 2), (1 + cut, 1 + cut, -1, 4))
    snapshot = states[1].clone()
    rest = run(torch.cat([x[1:], x[cut:-1]]), (0, length - 1, 1, 3), (length - 1, length, 2, 2))
    last = run(x[-1:], (0, 1, 2, 2))
    for pieces in ([both[:1], rest[:-1]], [both[1:], rest[-1:], last]):
        torch.testing.assert_close(torch.cat(pieces), whole, atol=tolerance, rtol=tolerance)
    assert torch.equal(states[1], snapshot)
    return [whole, torch.cat([both[:1], rest[:-1]]), torch.cat([both[1:], rest[-1:], last])], states[[0, 2, 3]]


def _expected(x, shape, weights):
    """The recurrence as its paper has it, in float64."""
    x, (convolution, log_rate, step_bias) = x.double(), (each.double() for each in weights)
    channels, kernels = x[..., : shape.channels].flatten(1).T, convolution.mT.reshape(-1, 1, shape.taps)
    mixed = F.silu(F.conv1d(F.pad(channels, (shape.taps - 1, 0)), kernels, groups=len(channels))).T.view(
        len(x), HEADS, -1
    )
    queries, keys, values = mixed.split([shape.key_dim, shape.key_dim, shape.group * shape.value_dim], 2)
    queries, keys = (each / (each.square().sum(2, True) + 1e-6).sqrt() for each in (queries, keys))
    b, a = x[..., shape.channels :, None, None].chunk(2, 2)
    betas, alphas = b.sigmoid(), (-log_rate.exp()[..., None, None] * F.softplus(a + step_bias[..., None, None])).exp()
    memory, outputs = x.new_zeros(HEADS, shape.group, shape.value_dim, shape.key_dim), []
    for q, k, v, alpha, beta in zip(
        queries[:, :, None, :, None], keys[:, :, None, :, None], values, alphas, betas, strict=True
    ):
        erase = torch.eye(shape.key_dim, device=x.device) - beta * k @ k.mT
        memory = alpha * memory @ erase + beta * v.view(HEADS, shape.group, -1, 1) @ k.mT
        outputs.append((memory @ q).flatten() * shape.key_dim**-0.5)
    return torch.stack(outputs).float()
