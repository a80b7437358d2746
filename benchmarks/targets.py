"""What the CPU workloads run against. Every target does the same work on the same token ids."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import httpx
import orjson

from splitfill._addresses import is_loopback

Prompt = list[int]


class Target(Protocol):
    # The processes whose memory counts, if they are known.
    pids: Sequence[int]

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        """Each prompt's total logprob."""
        ...

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[list[float]]:
        """Runs them at once, greedily, and gives the times at which each stream's tokens came."""
        ...


class OpenAiServer:
    def __init__(self, url: str, pids: Sequence[int] = ()) -> None:
        self.pids = pids
        direct = is_loopback(httpx.URL(url).host)
        self._http = httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), timeout=1800, trust_env=not direct)
        self._model = self._http.get("/v1/models").raise_for_status().json()["data"][0]["id"]

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        # As lm-eval asks: peers do not all take max_tokens=0.
        body = {"model": self._model, "prompt": prompts, "echo": True, "logprobs": top_k, "max_tokens": 1}
        reply = self._http.post("/v1/completions", json=body | {"temperature": 0}).raise_for_status()
        choices = orjson.loads(reply.content)["choices"]
        return [sum(choice["logprobs"]["token_logprobs"][1:-1]) for choice in choices]

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[list[float]]:
        def stream(prompt: Prompt) -> list[float]:
            body = {"model": self._model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
            body |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
            times, usage = [], {}
            with self._http.stream("POST", "/v1/completions", json=body) as response:
                for line in response.raise_for_status().iter_lines():
                    if line.startswith("data: {"):
                        event = json.loads(line.removeprefix("data: "))
                        times += [time.perf_counter()] * len(event.get("choices", ()))
                        usage = event.get("usage") or usage
            if usage.get("completion_tokens") != tokens:
                raise RuntimeError(f"Asked for {tokens} tokens, but the server reports {usage}.")
            return times

        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(stream, prompts))


class Transformers:
    """In this process, in float32. Prompts are scored one at a time, which is its fastest way on a CPU."""

    def __init__(self, model: str) -> None:
        import torch
        import transformers

        self.pids = [os.getpid()]
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        totals = []
        with self._torch.inference_mode():
            for prompt in prompts:
                ids = self._torch.tensor(prompt)
                logprobs = self._model(ids[None], use_cache=False).logits[0].log_softmax(-1)
                logprobs.topk(top_k)
                totals.append(float(logprobs[:-1].gather(1, ids[1:, None]).double().sum()))
        return totals

    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[list[float]]:
        times: list[float] = []

        def note_time(ids: Any, _: Any) -> Any:
            times.append(time.perf_counter())
            return self._torch.zeros(len(ids), dtype=self._torch.bool)

        ids = self._torch.tensor(prompts)
        with self._torch.inference_mode():
            self._model.generate(
                ids,
                attention_mask=self._torch.ones_like(ids),
                max_new_tokens=tokens,
                min_new_tokens=tokens,
                do_sample=False,
                stopping_criteria=[note_time],
            )
        return [times] * len(prompts)
