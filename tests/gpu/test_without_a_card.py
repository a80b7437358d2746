"""The kernels in Triton's interpreter and compiler.

Triton chooses between the two when it is imported, so each runs in a process of its own.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]
ROOT = Path(__file__).parents[2]
# For one program. sm_80 itself has 163 KiB, but its tiles also serve the smaller chips of Ampere and Ada.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}


@contextmanager
def running(log, interpret, *command):
    """Gives a function that waits for the command to succeed, and returns its lines."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=output, stderr=output
        )

    def lines():
        assert child.wait(280) == 0, log.read_text()
        return log.read_text().splitlines()

    try:
        yield lines
    finally:
        child.kill()
        child.wait()


@pytest.mark.slow
def test_kernels_pass_in_the_interpreter_and_compile_for_ampere_and_hopper(tmp_path):
    """One test, so that its processes run side by side. Without conftest.py, none of transformers is imported."""
    tests = ["pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tmp'}"]
    with (
        running(tmp_path / "serving.log", True, *tests, "tests/gpu/test_serving.py") as served,
        running(tmp_path / "kernels.log", True, *tests, "--noconftest", "tests/gpu/test_kernels.py") as compared,
        running(tmp_path / "compiler.log", False, "tests.gpu.compile_kernels", *map(str, SHARED_BYTES)) as compiled,
    ):
        reports = [json.loads(line) for line in compiled() if line.startswith("{")]
        for capability in SHARED_BYTES:
            check_compiled([report for report in reports if report["capability"] == capability], capability)
        for summary in (compared()[-1], served()[-1]):
            assert "passed" in summary and "skipped" not in summary


def check_compiled(compiled, capability):
    source = "".join(path.read_text() for path in (ROOT / "common/engine/backends/cuda").glob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", source) if f" {name}[" in source}
    assert {report["kernel"] for report in compiled} == launched
    for report in compiled:
        assert report["binary_bytes"] > 0
        assert report["shared_bytes"] <= SHARED_BYTES[capability], report
        assert capability != 90 or not report["spilled_bytes"], report
    on_tensor_cores = {report["kernel"] for report in compiled if report["wgmma" if capability == 90 else "mma"]}
    assert on_tensor_cores == {"_attend", "_reduce_product", "_expert_product", "_score_keys"} | (
        {"_attend_latents"} if capability == 80 else set()
    )
