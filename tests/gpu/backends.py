"""The kernels under test: a card's, or the same Triton kernels in the interpreter when TRITON_INTERPRET is set."""

import contextlib
import dataclasses
import os
import threading
from functools import cache
from unittest import mock

import pytest
import torch

from common.engine.backends.cuda.sharing import CardShare
from common.engine.backends.device import Device
from tests.support.clusters import in_process, processes

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter has no arithmetic for bfloat16.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETING else [torch.bfloat16])
NARROW = "float16" if INTERPRETING else "bfloat16"

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0),
    reason="the same bits are promised on Hopper and later",
)
needs_card_or_interpreter = pytest.mark.skipif(
    not (INTERPRETING or torch.cuda.is_available()),
    reason="torch sees no CUDA device; `pytest -m triton` runs this test in Triton's interpreter",
)


def open_triton(dtype, hopper=True, same_bits=False):
    """`hopper` picks the interpreter's tiles. A card has its own."""
    from common.engine.backends.cuda.card import open_card
    from common.engine.backends.cuda.operators import GRAPH_ROWS, triton_backend
    from common.engine.backends.cuda.tiling import Chip

    if not INTERPRETING:
        return open_card(CardShare(0, 1), dtype, same_bits)
    _mend_interpreter()
    device = Device()
    device.graph_rows = GRAPH_ROWS
    return triton_backend(device, dtype, Chip(hopper, multiprocessors=2), same_bits)


@contextlib.contextmanager
def serving(model, dtype, **flags):
    """A cluster on those kernels."""
    flags = {"dtype": dtype, "kv_tokens": 8192, "prefix_cache": False} | flags
    if not INTERPRETING:
        with processes(model, device="cuda", http=False, **flags) as cluster:
            yield cluster
        return

    def open_backend(assignment, role_processes, same_bits):
        return open_triton(getattr(torch, dtype), same_bits=same_bits)

    with (
        mock.patch("prefill_worker.engine.open_backend", open_backend),
        mock.patch("decode_worker.engine.open_backend", open_backend),
        mock.patch("torch.nn.functional.linear", _row_by_row),
        mock.patch("torch.mm", lambda rows, matrix, out: out.copy_(_row_by_row(rows, matrix.T))),
        in_process(model, **flags) as cluster,
    ):
        yield cluster


def _row_by_row(rows, weight, bias=None):
    """In float64, a row's bits do not depend on its batch. That says nothing of cuBLAS."""
    products = (rows.double()[..., None, :] * weight.double()).sum(-1)
    return (products if bias is None else products + bias).to(rows.dtype)


@cache
def _mend_interpreter():
    from triton.runtime import interpreter

    patch_tensor, run, lock = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.run, threading.Lock()
    patch_once = cache(interpreter._patch_lang)

    def with_index(tensor, scope):
        """Triton 3.6 takes a loop's bounds with int(array), which NumPy 2.4 refuses for an array of one element."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def run_alone(*values, **named):
        """The interpreter's state is global, and a cluster in one process has several model threads."""
        with lock:
            return run(*values, **named)

    def call(self, *values, **named):
        """Patching the language anew at every call between Triton functions would take a third of the time."""
        patch_once(self.fn)
        return self.rewrite()(*values, **named)

    def dot(_, left, right, sums, *__):
        """In float32, NumPy rounds a row by its place in the tile on some processors. A card does not."""
        product = left.data.astype("float64") @ right.data.astype("float64")
        return interpreter.TensorHandle(product.astype(sums.data.dtype) + sums.data, sums.dtype.scalar)

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot = with_index, dot
    interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = run_alone, call
    # Another quarter would go to overflow checks whose results are read only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
