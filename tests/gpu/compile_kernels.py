"""Compiles every kernel for a chip that is not here: python -m tests.gpu.compile_kernels CAPABILITY...

The real launchers run on CPU tensors, so each kernel gets the arguments that it would get on a card.
Prints a line of JSON for each.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from common.engine.backends.cuda.operators import triton_backend
from common.engine.backends.cuda.tiling import Chip
from common.engine.backends.device import Device
from common.engine.backends.formats import WHOLE, Quantised
from common.engine.backends.index_keys import IndexKeys, Search
from common.engine.backends.reference.delta_rule import DeltaShape, DeltaWeights, Segments
from common.engine.backends.reference.gemm import Matrix
from common.engine.backends.reference.rowwise import HeadNorms
from common.engine.batch import SequenceRows, causal

VOCAB_SIZE, HIDDEN_SIZE = 128256, 4096
SEEN = causal([SequenceRows(range(2), 2, [0])], 64, 0)


def spilled_bytes(cubin):
    """A kernel has a stack only for registers that did not fit."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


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
            facts |= {"spilled_bytes": spilled_bytes(compiled.asm["cubin"])}
            print(json.dumps(facts))

        return launch

    triton.JITFunction.__getitem__ = launcher


def attention(ops, heads, kv_heads, dim, cap=0.0, sinks=None):
    queries, kv = (torch.empty(shape, dtype=ops.dtype) for shape in [(2, heads, dim), (64, 2, kv_heads, dim)])
    ops.attention.plan(SEEN)(queries, kv, 1.0, cap, sinks)
    ops.attention.plan_fixed(SEEN.on_device(Device()))(queries, kv, 1.0, cap, sinks)


def products(ops, dim, with_head, cap=0.0):
    attention(ops, 32, 8, dim, cap)
    index = torch.zeros(2, dtype=torch.int64)
    if with_head:
        weight = torch.empty(VOCAB_SIZE, HIDDEN_SIZE, dtype=ops.dtype)  # never touched, so it takes no memory
        ops.gemm.fused_head(Matrix(weight, *weight.shape), cap).logprobs(weight[:2], index)


def sparse_and_experts(ops, fp8):
    """At the sizes of DeepSeek V3.2."""

    def empty(*shape, dtype=ops.dtype):
        return torch.empty(shape, dtype=dtype)

    keys = IndexKeys(empty(64, 128, dtype=torch.int8), torch.empty(64, 1)) if fp8 else IndexKeys(empty(64, 128))
    search = Search(empty(2, 64, 128), torch.empty(2, 64), 2048)
    selected = ops.attention.plan_selection(SEEN)(search, keys)
    ops.attention.attend_selected(empty(2, 128, 576), empty(64, 576), selected, 512, 1.0)
    gate_up, down = Matrix(empty(256, 512, 256), 512, 256), Matrix(empty(256, 256, 256), 256, 256)
    routing = torch.zeros(2, 8, dtype=torch.int64), torch.empty(2, 8)
    ops.gemm.experts(empty(2, 256), *routing, gate_up, partial(ops.rowwise.gate, function="gelu_tanh"), down)


def quantised(ops):
    """The experts of DeepSeek V3.2, Kimi K2.5 and gpt-oss, and a product of a Llama with a scale for each output."""

    def matrix(format, *shape):
        codes, scales = ops.gemm.allocate_quantised(shape, format)
        return Matrix(codes, *shape[-2:], scales, format)

    routing = torch.zeros(2, 8, dtype=torch.int64), torch.empty(2, 8)
    for format, width in [
        (Quantised("e4m3", 16, 128, torch.float32), 7168),
        (Quantised("int4", 1, 32, torch.bfloat16), 7168),
        (Quantised("e2m1", 1, 32, torch.uint8), 2880),
    ]:
        x, stack = torch.empty(2, width, dtype=ops.dtype), matrix(format, 8, width, width)
        ops.gemm.experts(x, *routing, stack, lambda inner: inner, stack)
    llama = matrix(Quantised("e4m3", 1, WHOLE, torch.bfloat16), 1024, HIDDEN_SIZE)
    ops.gemm.linear(torch.empty(2, HIDDEN_SIZE, dtype=ops.dtype), llama)


def other_published_shapes(ops):
    def empty(*shape):
        return torch.empty(shape, dtype=ops.dtype)

    # gpt-oss-20b
    attention(ops, 64, 8, 64, sinks=torch.empty(64))
    gate_up, down = Matrix(empty(32, 5760, 2880), 5760, 2880), Matrix(empty(32, 2880, 2880), 2880, 2880)
    routing, biases = (torch.zeros(2, 4, dtype=torch.int64), torch.empty(2, 4)), (empty(32, 5760), empty(32, 2880))
    ops.gemm.experts(empty(2, 2880), *routing, gate_up, lambda inner: empty(len(inner), 2880), down, biases)
    # The global layers of Gemma 4 26B-A4B
    attention(ops, 16, 2, 512)
    # DeepSeek V3
    ops.attention.plan(SEEN).over_latents(empty(2, 128, 576), empty(64, 576), 512, 1.0)
    # GLM-5
    search = Search(empty(2, 32, 128), torch.empty(2, 32), 2048)
    selected = ops.attention.plan_selection(SEEN)(search, IndexKeys(empty(64, 128)))
    ops.attention.attend_selected(empty(2, 64, 576), empty(64, 576), selected, 512, 1.0)


def the_rest(ops):
    def empty(*shape):
        return torch.empty(shape, dtype=ops.dtype)

    index, logits = torch.zeros(2, dtype=torch.int64), torch.empty(2, VOCAB_SIZE)
    for weight in (None, torch.empty(HIDDEN_SIZE)):
        ops.rowwise.rms_norm(empty(2, HIDDEN_SIZE), weight, 1e-5)
    norms, rotation = HeadNorms(torch.empty(128), torch.empty(128), 1e-5), torch.empty(2, 128)
    for given in ((None, None), (None, rotation), (norms, rotation), (norms._replace(of_values=True), rotation)):
        ops.rowwise.rotate_and_store(empty(2, 48 * 128), *given, empty(64, 2, 8, 128), index)
    ops.rowwise.gate(empty(2, 2 * 14336), "silu")
    ops.logits.top_ids(logits, ops.logits.summarise(logits, index, True, True).group_peaks, 5)
    ops.logits.keep_share(logits, logits, torch.empty(len(logits), 1, dtype=torch.float64))
    ops.logits.gumbel(np.zeros((2, 2), np.uint32), VOCAB_SIZE)
    ops.logits.gumbel_at(np.zeros((2, 2), np.uint32), torch.zeros(2, 20, dtype=torch.int64))


def recurrence(ops):
    """At the sizes of Qwen3.5."""
    shape, segments = DeltaShape(2, 128, 128, 4), Segments(*torch.tensor([[0], [2], [-1], [0]]))
    weights = DeltaWeights(torch.empty(16, shape.taps, shape.channels), *torch.empty(2, 16, shape.group))
    rows = torch.empty(2, 16, shape.channels + 2 * shape.group, dtype=ops.dtype)
    ops.delta_rule.run(rows, shape, weights, torch.empty(1, 16, shape.words), segments)


def ops_for(capability, dtype):
    compile_instead_of_launching(capability)
    return triton_backend(Device(), dtype, Chip(capability == 90, 132), same_bits=False).ops


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        products(ops_for(capability, torch.bfloat16), 128, with_head=True)
        the_rest(ops_for(capability, torch.bfloat16))
        recurrence(ops_for(capability, torch.bfloat16))
        sparse_and_experts(ops_for(capability, torch.bfloat16), fp8=True)
        other_published_shapes(ops_for(capability, torch.bfloat16))
        quantised(ops_for(capability, torch.bfloat16))
        # The other tilings are the same on every chip, so the one with less shared memory is their test.
        if capability != 90:
            products(ops_for(capability, torch.float16), 256, with_head=False, cap=50.0)
            products(ops_for(capability, torch.bfloat16), 512, with_head=False)
            products(ops_for(capability, torch.float32), 512, with_head=False)
            sparse_and_experts(ops_for(capability, torch.float32), fp8=False)
            products(ops_for(capability, torch.float32), 256, with_head=True, cap=30.0)
