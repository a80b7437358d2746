"""A family that we implement, on our own layers and on transformers', in alternating turns.

python -m benchmarks.hosted [--model distilbert/distilgpt2]
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict

import psutil

from benchmarks.cpu import MODEL, prompt_source, start_splitfill
from benchmarks.report import Results, print_medians
from benchmarks.targets import Draws, OpenAiServer
from benchmarks.workloads import Figures, NewPrompt

_IMPLEMENTATIONS = {"own": "auto", "transformers": "transformers"}


def cpu_s(server: OpenAiServer) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in server.pids)


def score(server: OpenAiServer, new_prompt: NewPrompt) -> Figures:
    start = time.perf_counter()
    server.score([new_prompt(512) for _ in range(16)], top_k=5)
    return {"tokens/s": 16 * 512 / (time.perf_counter() - start)}


def generate(server: OpenAiServer, new_prompt: NewPrompt) -> Figures:
    figures = {}
    for streams in (1, 16):
        start = time.perf_counter()
        server.generate([new_prompt(128) for _ in range(streams)], Draws(64))
        figures[f"tokens/s on {streams}"] = streams * 64 / (time.perf_counter() - start)
    return figures


WORKLOADS = {"score": score, "generate": generate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()

    results: Results = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, model_impl in _IMPLEMENTATIONS.items():
            # One turn fills a pool of this size, so that no later one meets fresh memory.
            flags, start = {"kv_tokens": 8192, "model_impl": model_impl, "speculate": "off"}, time.perf_counter()
            servers[name] = start_splitfill(stack, arguments.model, **flags)
            results["start: s"][name].append(time.perf_counter() - start)
        for number, workload in enumerate(arguments.workloads):
            for turn in range(1 + arguments.turns):
                for name, server in servers.items():
                    start = cpu_s(server)
                    figures = WORKLOADS[workload](server, prompt_source(number, turn))
                    figures["CPU s"] = cpu_s(server) - start
                    for figure, value in figures.items() if turn else ():
                        results[f"{workload}: {figure}"][name].append(value)
    for turns in results.values():
        turns["ratio"] = [statistics.median(b / a for a, b in zip(*turns.values(), strict=True))]
    print_medians(results)


if __name__ == "__main__":
    main()
