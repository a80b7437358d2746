"""Runs the CPU workloads against Splitfill and its peers in alternating turns, and prints the medians.

python -m benchmarks.cpu --vllm vLLM http://127.0.0.1:8101 --llama-cpp llama.cpp http://127.0.0.1:8111 --json cpu.json

Workloads after a peer's address limit it to those. A peer that computes in bfloat16 must have that word in its name.
Goals against vLLM and llama.cpp take the peers whose names begin so.
"""

import argparse
import contextlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil
from transformers import AutoTokenizer

from benchmarks.ceiling import ceiling_tokens_per_s
from benchmarks.report import BFLOAT16, CEILING, DEFAULT, PLAIN, Results, print_report
from benchmarks.targets import CTranslate2, Draws, LlamaCppServer, OpenAiServer, Prompt, Target, UnsupportedError
from benchmarks.texts import PROSE, REPEATING
from benchmarks.workloads import WORKLOADS, Inputs, NewPrompt
from splitfill import LocalCluster, Settings
from splitfill.errors import StartupError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each server's settings, and the workloads on which they matter.
_OUR_SERVERS: dict[str, tuple[dict[str, str], Collection[str]]] = {
    DEFAULT: ({}, WORKLOADS),
    PLAIN: ({"speculate": "off"}, ("repeat", "prose_1", "greedy_1", "prose_16")),
    BFLOAT16: ({"dtype": "bfloat16"}, ("score",)),
}


class Entrant(NamedTuple):
    target: Target
    workloads: Collection[str]


def prompt_source(*seed: int, vocab_size: int = 30_000) -> NewPrompt:
    generator = np.random.default_rng(seed)
    return lambda length: generator.integers(100, vocab_size, length).tolist()


def start_splitfill(stack: contextlib.ExitStack, model: str, **flags: Any) -> OpenAiServer:
    before = set(psutil.Process().children())
    cluster = stack.enter_context(LocalCluster(Settings(model, port=0, grpc_port=0, device="cpu", **flags)))
    return OpenAiServer(cluster.http_url, [child.pid for child in set(psutil.Process().children()) - before])


class Run:
    def __init__(self, model: str, scale: float) -> None:
        self._model, self._scale, self._tokenizer = model, scale, AutoTokenizer.from_pretrained(model)
        self._seed = time.time_ns()  # no random prompt repeats, so a server that outlives this run has none cached
        self.entrants: dict[str, Entrant] = {}
        self.figures: Results = defaultdict(lambda: defaultdict(list))
        # workload -> target -> why it has no figure
        self.blanks: dict[str, dict[str, str]] = defaultdict(dict)

    def start_ours(self, stack: contextlib.ExitStack, workloads: Collection[str]) -> None:
        for name, (flags, own) in _OUR_SERVERS.items():
            if not (wanted := [workload for workload in own if workload in workloads]):
                continue
            start = time.perf_counter()
            try:
                server = start_splitfill(stack, self._model, **flags)
            except StartupError as error:
                if name != BFLOAT16:  # which only some CPUs have
                    raise
                self.blanks["score"][name] = str(error)
                continue
            server.score([[1, 2]], top_k=1)
            self.figures["start to first answer: s"][name].append(time.perf_counter() - start)
            self.entrants[name] = Entrant(server, wanted)

    def warm_up(self) -> None:
        """Some compile code at the first request of a kind."""
        prompts = [self._chat(REPEATING["quote"]), self._chat(PROSE[0])]
        for target, workloads in self.entrants.values():
            target.generate(prompts, Draws(8))
            if set(workloads) == {"repeat"}:  # top-k kills a vLLM 0.32 that speculates on the CPU
                continue
            target.generate(prompts, Draws(8, temperature=0.7, top_k=20, top_p=0.95))
            with contextlib.suppress(UnsupportedError):
                target.score([prompt_source(self._seed)(16)], top_k=5)

    def take_turn(self, workload: str, turn: int) -> None:
        names = [name for name, entrant in self.entrants.items() if workload in entrant.workloads]
        for name in reversed(names) if turn % 2 else names:
            new_prompt = prompt_source(self._seed, 1 + list(WORKLOADS).index(workload), turn)
            inputs, start = Inputs(new_prompt, self._chat, turn, self._scale), time.perf_counter()
            try:
                target = self.entrants[name].target
                target.generate([[1, 2]], Draws(2))  # the system may have dropped an idle server's mapped weights
                figures = WORKLOADS[workload](target, inputs)
            except UnsupportedError as error:
                self.blanks[workload][name] = str(error)
                continue
            except (httpx.HTTPError, RuntimeError) as error:
                if name in _OUR_SERVERS:
                    raise
                self.blanks[workload][name] = reason = f"It failed in turn {turn + 1}: {error!r}"
                print(f"{workload}, {name}: {reason}", file=sys.stderr)
                continue
            for figure, value in figures.items():
                self.figures[f"{workload}: {figure}"][name].append(float(value))
            rounded = {figure: round(float(value), 2) for figure, value in figures.items()}
            print(f"{turn + 1}. {workload}, {name}, in {time.perf_counter() - start:.1f} s: {rounded}", file=sys.stderr)
            if name.startswith("vLLM"):
                time.sleep(1)  # its processes poll for this long after their last work
        if workload == "score":
            self.figures["score: tokens/s"][CEILING].append(ceiling_tokens_per_s(self._model, 512))

    def _chat(self, text: str) -> Prompt:
        messages = [{"role": "user", "content": text}]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    for flag in ("--vllm", "--llama-cpp"):
        parser.add_argument(flag, nargs="+", action="append", default=[], metavar=("NAME URL", "WORKLOAD"))
    parser.add_argument("--ctranslate2", nargs=2, metavar=("PYTHON", "FOLDER"), help="its Python, and its model")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="an eighth of every length, to check that all runs")
    parser.add_argument("--json", type=Path, help="write every turn's figures here")
    arguments = parser.parse_args()
    for words in arguments.vllm + arguments.llama_cpp:
        if len(words) < 2 or not set(words[2:]) <= set(WORKLOADS):
            parser.error(f"'{' '.join(words)}' is not a name, a URL and any of {', '.join(WORKLOADS)}")
    return arguments


def main() -> None:
    arguments = _parse()
    run = Run(arguments.model, 1 / 8 if arguments.smoke else 1)
    with contextlib.ExitStack() as stack:
        run.start_ours(stack, arguments.workloads)
        for kind, peers in ((OpenAiServer, arguments.vllm), (LlamaCppServer, arguments.llama_cpp)):
            for name, url, *workloads in peers:
                run.entrants[name] = Entrant(kind(url), workloads or WORKLOADS)
        if arguments.ctranslate2:
            library = stack.enter_context(contextlib.closing(CTranslate2(*arguments.ctranslate2)))
            run.entrants["CTranslate2"] = Entrant(library, WORKLOADS)
        run.warm_up()
        for turn in range(arguments.turns):
            for workload in arguments.workloads:
                run.take_turn(workload, turn)
                if arguments.json:  # each time, so that a run that is cut short leaves its figures
                    arguments.json.write_text(json.dumps({"figures": run.figures, "blanks": run.blanks}, indent=1))
    print_report(run.figures, run.blanks)


if __name__ == "__main__":
    main()
