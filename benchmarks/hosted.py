"""A family that we implement, on our own layers and on transformers', in alternating turns.

python -m benchmarks.hosted [--model distilbert/distilgpt2]
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict

import psutil

from benchmarks.cpu import MODEL, Results, print_medians, prompt_source
from benchmarks.targets import OpenAiServer
from benchmarks.workloads import WORKLOADS
from splitfill import LocalCluster, Settings

_IMPLEMENTATIONS = {"own": "auto", "transformers": "transformers"}


def cpu_s(server: OpenAiServer) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in server.pids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=["score", "generate"], default=["score", "generate"])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()

    results: Results = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, model_impl in _IMPLEMENTATIONS.items():
            # One turn fills a pool of this size, so that no later one meets fresh memory.
            flags = {"port": 0, "grpc_port": 0, "device": "cpu", "kv_tokens": 8192, "model_impl": model_impl}
            start, before = time.perf_counter(), set(psutil.Process().children())
            url = stack.enter_context(LocalCluster(Settings(arguments.model, **flags))).http_url
            servers[name] = OpenAiServer(url, [child.pid for child in set(psutil.Process().children()) - before])
            results["start: s"][name].append(time.perf_counter() - start)
        for number, workload in enumerate(arguments.workloads):
            for turn in range(1 + arguments.turns):
                for name, server in servers.items():
                    start = cpu_s(server)
                    figures = WORKLOADS[workload](server, prompt_source(number, turn))
                    figures["CPU s"] = cpu_s(server) - start
                    for figure, value in figures.items() if turn else ():
                        results[f"{workload}: {figure}"][name].append(value)
    for figure, turns in results.items():
        if "logprob" not in figure:
            turns["ratio"] = [statistics.median(b / a for a, b in zip(*turns.values(), strict=True))]
    print_medians(results)


if __name__ == "__main__":
    main()
