"""Answers `targets.CTranslate2`, a line of JSON for each call. It runs in CTranslate2's environment."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import ctranslate2

Prompts = list[list[int]]


class Worker:
    def __init__(self, folder: str) -> None:
        threads = len(os.sched_getaffinity(0))
        self._generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)
        self._vocabulary = json.loads(Path(folder, "vocabulary.json").read_text())

    def score(self, prompts: Prompts) -> list[float]:
        results = self._generator.score_batch(self._spell(prompts), max_input_length=0)
        return [sum(result.log_probs) for result in results]

    def generate(
        self,
        prompts: Prompts,
        max_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
        ignore_eos: bool,
    ) -> list[dict[str, list[Any]]]:
        streams: list[dict[str, list[Any]]] = [{"ids": [], "times": []} for _ in prompts]

        def note(step: Any) -> None:
            streams[step.batch_id]["ids"].append(step.token_id)
            streams[step.batch_id]["times"].append(time.perf_counter())  # one clock for all processes

        if seed is not None:
            ctranslate2.set_random_seed(seed)
        sampling = {"sampling_temperature": temperature, "sampling_topk": top_k, "sampling_topp": top_p}
        self._generator.generate_batch(
            self._spell(prompts),
            max_length=max_tokens,
            min_length=max_tokens if ignore_eos else 0,
            include_prompt_in_result=False,
            callback=note,
            **(sampling if temperature else {}),
        )
        return streams

    def _spell(self, prompts: Prompts) -> list[list[str]]:
        return [[self._vocabulary[token] for token in prompt] for prompt in prompts]


if __name__ == "__main__":
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(**arguments)), flush=True)
