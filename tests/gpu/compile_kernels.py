"""Compiles every kernel for a chip that is not here: python -m tests.gpu.compile_kernels CAPABILITY...

The real launchers run on CPU tensors, so each kernel gets the arguments that it would get on a card.
Prints a line of JSON for each.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from common.engine.batch import FixedVisibility, SequenceRows, causal
from common.engine.kernels.cuda.fused import TritonKernels
from common.engine.kernels.cuda.tiling import Chip
from common.engine.kernels.index_keys import IndexKeys, Search
from common.engine.kernels.plain import Norm

VOCAB_SIZE, HIDDEN_SIZE = 128256, 4096


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def launcher(kernel, _grid):
        def launch(*arguments, **options):
            compiled = kernel.run(*arguments, grid=None, warmup=True, **options)
            ptx = compiled.asm["ptx"]
            facts = {"capability": capability, "kernel": kernel.__name__, "shared_bytes": compiled.metadata.shared}
            facts |= {"binary_bytes": len(compiled.asm["cubin"]), "wgmma": "wgmma" in ptx, "mma": "mma.sync" in ptx}
            print(json.dumps(facts))

        return launch

    triton.JITFunction.__getitem__ = launcher


def products(kernels, dim, with_head, cap=0.0):
    queries, kv = (torch.empty(shape, dtype=kernels.dtype) for shape in [(2, 32, dim), (64, 2, 8, dim)])
    index = torch.zeros(2, dtype=torch.int64)
    kernels.plan_attention(causal([SequenceRows(range(2), 2, [0])], 64, None))(queries, kv, 1.0, cap)
    kernels.plan_fixed_attention(FixedVisibility(index, index, index, index, 64))(queries, kv, 1.0, cap)
    if with_head:
        weight = torch.empty(VOCAB_SIZE, HIDDEN_SIZE, dtype=kernels.dtype)  # never touched, so it takes no memory
        kernels.capped_head(weight, cap).own_logprobs(weight[:2], index)


def sparse_and_experts(kernels, fp8):
    """At the sizes of DeepSeek V3.2."""

    def empty(*shape, dtype=kernels.dtype):
        return torch.empty(shape, dtype=dtype)

    keys = IndexKeys(empty(64, 128, dtype=torch.int8), torch.empty(64, 1)) if fp8 else IndexKeys(empty(64, 128))
    search = Search(empty(2, 64, 128), torch.empty(2, 64), 2048)
    selected = kernels.plan_selection(causal([SequenceRows(range(2), 2, [0])], 64, None))(search, keys)
    kernels.attend_selected(empty(2, 128, 576), empty(64, 576), selected, 512, 1.0)
    experts = kernels.experts([(empty(512, 256), empty(256, 256))] * 256, kernels.gelu_gate)
    experts(empty(2, 256), torch.zeros(2, 8, dtype=torch.int64), torch.empty(2, 8))


def the_rest(kernels):
    def empty(*shape):
        return torch.empty(shape, dtype=kernels.dtype)

    index, logits = torch.zeros(2, dtype=torch.int64), torch.empty(2, VOCAB_SIZE)
    for delta in (None, empty(2, HIDDEN_SIZE)):
        kernels.add_norm(empty(2, HIDDEN_SIZE), delta, Norm(empty(HIDDEN_SIZE), 1e-5))
    for norm in (None, Norm(empty(40, 128), 1e-5)):
        rotation = torch.empty(2, 1, 64, dtype=torch.complex64)
        kernels.rotate_and_store(empty(2, 48 * 128), rotation, norm, empty(64, 2, 8, 128), index)
    kernels.gate(empty(2, 2 * 14336))
    kernels.top_ids(logits, kernels.summarise(logits, index, True, True).group_peaks, 5)
    kernels.gumbel(np.zeros((2, 2), np.uint32), VOCAB_SIZE)


def kernels_for(capability, dtype):
    compile_instead_of_launching(capability)
    return TritonKernels(torch.device("cpu"), dtype, Chip(capability == 90, 132))


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        products(kernels_for(capability, torch.bfloat16), 128, with_head=True)
        the_rest(kernels_for(capability, torch.bfloat16))
        sparse_and_experts(kernels_for(capability, torch.bfloat16), fp8=True)
        # The other tilings are the same on every chip, so the one with less shared memory is their test.
        if capability != 90:
            products(kernels_for(capability, torch.float16), 256, with_head=False, cap=50.0)
            products(kernels_for(capability, torch.bfloat16), 512, with_head=False)
            products(kernels_for(capability, torch.float32), 512, with_head=False)
            sparse_and_experts(kernels_for(capability, torch.float32), fp8=False)
            products(kernels_for(capability, torch.float32), 256, with_head=True, cap=30.0)
