"""The kernels in Triton's interpreter and compiler.

Triton chooses between the two when it is imported, so each runs in a process of its own.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]
ROOT = Path(__file__).parents[2]
# For one program. sm_80 itself has 163 KiB, but its tiles also serve the smaller chips of Ampere and Ada.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
INTERPRETED = ["tests/gpu/test_kernels.py", "tests/gpu/test_serving.py"]


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    """Starts both processes at once. output_of(name) waits for one to succeed."""
    folder, children = tmp_path_factory.mktemp("triton"), {}
    commands = {
        "interpreter": ["pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={folder / 'tmp'}", *INTERPRETED],
        "compiler": ["tests.gpu.compile_kernels", *map(str, SHARED_BYTES)],
    }
    for name, command in commands.items():
        environment = os.environ | {"TRITON_INTERPRET": str(int(name == "interpreter")), "CUDA_VISIBLE_DEVICES": ""}
        with (folder / name).open("w") as log:
            children[name] = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT
            )

    def wait(name):
        status, output = children[name].wait(280), (folder / name).read_text()
        assert status == 0, output
        return output

    yield wait
    for child in children.values():
        child.kill()
        child.wait()


def test_kernels_match_their_twins_and_serve_a_model_in_the_interpreter(output_of):
    summary = output_of("interpreter").splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_shared_memory(output_of, capability):
    reports = [json.loads(line) for line in output_of("compiler").splitlines() if line.startswith("{")]
    compiled = [report for report in reports if report["capability"] == capability]
    source = "".join(path.read_text() for path in (ROOT / "common/engine/kernels/cuda").glob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", source) if f" {name}[" in source}
    assert {report["kernel"] for report in compiled} == launched
    for report in compiled:
        assert report["binary_bytes"] > 0
        assert report["shared_bytes"] <= SHARED_BYTES[capability], report
    on_tensor_cores = {report["kernel"] for report in compiled if report["wgmma" if capability == 90 else "mma"]}
    assert on_tensor_cores == {"_attend", "_reduce_product"}
