"""All that needs a card, in ten minutes and without downloads: the GPU tests, then the benchmark. It writes JSON.

python -m benchmarks.card --output card.json

Nothing stops it. What fails is recorded with its error, and what the time did not reach is listed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.card_shard import NOT_REACHED, read_outcomes

ROOT = Path(__file__).parents[1]
# These size their pools by the card's free memory, so they run after the others.
ALONE = "whole_card"
_LOG_CHARS = 4000
# pytest has passed, has failed a test or has found none, or the time ran out.
_ORDERLY = (0, 1, 5, None)


class Process:
    def __init__(self, log: Path, *arguments: str) -> None:
        self._log = log
        with log.open("w") as output:
            command, environment = [sys.executable, "-m", *arguments], os.environ | {"HF_HUB_OFFLINE": "1"}
            self._popen = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)

    def finish(self, deadline_s: float) -> dict[str, Any]:
        """Its status is None if the time ran out."""
        status = None
        try:
            status = self._popen.wait(max(0, deadline_s - time.monotonic()))
        except subprocess.TimeoutExpired:
            for each in (*psutil.Process(self._popen.pid).children(recursive=True), self._popen):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            self._popen.wait()
        return {"status": status} | (
            {"log": self._log.read_text(errors="replace")[-_LOG_CHARS:]} if status != 0 else {}
        )


def run_tests(folder: Path, selection: list[str], shards: int, deadline_s: float) -> dict[str, Any]:
    tests: dict[str, str] = {}
    broken = []

    def run_shard(shard: int) -> None:
        """After a crash or a CUDA error, a fresh process takes the tests that are left."""
        own = Path(tempfile.mkdtemp(dir=folder))
        options = f"--shard={shard}/{shards}", f"--outcomes={own / 'outcomes'}", f"--basetemp={own / 'tmp'}"
        outcomes: dict[str, str] = {}
        while True:
            command = "pytest", "-q", "-p", "no:cacheprovider", "-p", "benchmarks.card_shard", *selection, *options
            ended = Process(own / "log", *command).finish(deadline_s)
            if ended["status"] not in _ORDERLY:
                broken.append(ended)
            before, outcomes = outcomes, read_outcomes(own / "outcomes")
            tests.update(outcomes)
            if ended["status"] is None or outcomes == before or NOT_REACHED not in outcomes.values():
                return

    with ThreadPoolExecutor(shards) as threads:
        list(threads.map(run_shard, range(shards)))
    return {"tests": tests, "broken": broken}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("card.json"))
    parser.add_argument("--seconds", type=float, default=570, help="for everything; the tests get up to half")
    parser.add_argument("--shards", type=int, default=max(1, min(8, (os.cpu_count() or 1) // 2)))
    parser.add_argument("--tests", default="tests/gpu", help="the file or folder of the tests")
    parser.add_argument(
        "--tiny", action="store_true", help="check this script without a card; its figures mean nothing"
    )
    asked, start_s = parser.parse_args(), time.monotonic()
    results: dict[str, Any] = {"tests": {}, "broken": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for names, shards, share in ((f"not {ALONE}", asked.shards, 0.35), (ALONE, 1, 0.5)):
            found = run_tests(folder, [asked.tests, "-m", "gpu", "-k", names], shards, start_s + share * asked.seconds)
            results = {"tests": results["tests"] | found["tests"], "broken": results["broken"] + found["broken"]}
            asked.output.write_text(json.dumps(results, indent=2) + "\n")
        figures = folder / "figures.json"
        benchmark = Process(folder / "log", "benchmarks.gpu", f"--output={figures}", *["--tiny"] * asked.tiny)
        results["benchmark"] = benchmark.finish(start_s + asked.seconds)
        with contextlib.suppress(OSError, ValueError):
            results["benchmark"] |= json.loads(figures.read_text())
    kinds = [outcome.partition(":")[0] for outcome in results["tests"].values()]
    summary = {kind: kinds.count(kind) for kind in sorted(set(kinds))} | {"seconds": round(time.monotonic() - start_s)}
    asked.output.write_text(json.dumps({"summary": summary} | results, indent=2) + "\n")
    print(f"Tests: {summary}. The benchmark's status: {results['benchmark']['status']}. See {asked.output}.")
    sound = set(kinds) <= {"passed", "skipped"} and not results["broken"] and results["benchmark"]["status"] == 0
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
