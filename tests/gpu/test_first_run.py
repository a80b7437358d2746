"""The command for a first run on a card, on tests that stand for the ways in which such a run goes wrong."""

import time

from benchmarks.card import Process, run_tests

TESTS = """
import os
def test_wrong(): os.environ["BROKEN"] = "1"; raise RuntimeError("CUDA error: the cause")
def test_crash(): os._exit(139)
def test_after_the_error(): assert "BROKEN" not in os.environ
def test_after_the_crash(): pass
"""


def test_one_run_shows_all_that_is_broken(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    results = run_tests(tmp_path, [str(tmp_path / "test_it.py")], 2, time.monotonic() + 200)
    outcomes = {name.partition("::test_")[2]: outcome for name, outcome in results["tests"].items()}
    assert "the cause" in outcomes.pop("wrong")
    assert outcomes == {"crash": "unfinished", "after_the_error": "passed", "after_the_crash": "passed"}
    assert [each["status"] for each in results["broken"]] == [139]


def test_what_hangs_is_ended_at_the_deadline(tmp_path):
    hung = Process(tmp_path / "log", "timeit", "import time; time.sleep(1000)")
    assert hung.finish(time.monotonic() + 0.1)["status"] is None
