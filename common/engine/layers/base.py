"""A module is built without memory, on `meta`, and says which tensors of a checkpoint fill its parameters."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Source(NamedTuple):
    """A tensor of a checkpoint, and how it is written in place."""

    name: str
    shape: tuple[int, ...]
    # Takes `tensor[share]`. None where other ranks hold all of it, so that it is checked and never read.
    write: Callable[[Tensor], object] | None
    share: tuple[slice, ...] = ()

    def cut(self, own: range, dim: int = 0) -> "Source":
        """For a rank that holds only this run of the tensor."""
        share = *[slice(None)] * dim, slice(own.start, own.stop)
        return self._replace(write=self.write if own else None, share=share)


def parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Module(nn.Module):
    """Its forward pass gives a tensor."""

    __call__: Callable[..., Tensor]


class Loadable(Module):
    """By default, a parameter has the name and shape that it has in a checkpoint."""

    # Submodules that it lacks, whose tensors a checkpoint may still hold.
    unused: tuple[str, ...] = ()

    def sources(self, path: str) -> Iterator[Source]:
        """`path` is this module's name in the model."""
        for name, own in self.named_parameters(recurse=False):
            yield Source(f"{path}.{name}", tuple(own.shape), partial(self._fill, name))

    def allocate(self, path: str, device: torch.device, stored: Mapping[str, torch.dtype]) -> None:
        """`stored` has the type of each source in the checkpoint."""
        for name, own in list(self.named_parameters(recurse=False)):
            if own.is_meta:
                setattr(self, name, nn.Parameter(torch.empty(own.shape, dtype=own.dtype, device=device), False))

    def _fill(self, name: str, values: Tensor, first: int = 0) -> None:
        self.get_parameter(name)[first : first + len(values)].copy_(values)
