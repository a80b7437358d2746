"""What the CPU workloads run against. Every target does the same work on the same token ids."""

import contextlib
import json
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import httpx
import orjson

from splitfill._addresses import is_loopback

Prompt = list[int]


class UnsupportedError(Exception):
    """Says why a target cannot do a workload."""


@dataclass(frozen=True)
class Draws:
    """How to generate. Each stream adds its number to the seed."""

    max_tokens: int
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int | None = None
    ignore_eos: bool = True


@dataclass
class Stream:
    """The tokens so far, and when each came. Those of one event have the same time."""

    ids: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


class Target(Protocol):
    # The processes whose memory counts, if they are known.
    pids: Sequence[int]

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        """Each prompt's total logprob."""
        ...

    def generate(self, prompts: Sequence[Prompt], draws: Draws) -> list[Stream]:
        """Runs them at once. No cache helps."""
        ...


class OpenAiServer:
    """Splitfill or vLLM."""

    def __init__(self, url: str, pids: Sequence[int] = ()) -> None:
        self.pids = pids
        direct = is_loopback(httpx.URL(url).host)
        # A connection that is kept between turns may be closed by the server just as it is used again.
        limits, base_url = httpx.Limits(max_keepalive_connections=0), url.rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(base_url=base_url, timeout=1800, limits=limits, trust_env=not direct)
        self._model = self._http.get("/v1/models").raise_for_status().json()["data"][0]["id"]

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        # As lm-eval asks: peers do not all take max_tokens=0.
        body = {"model": self._model, "prompt": prompts, "echo": True, "logprobs": top_k, "max_tokens": 1}
        reply = self._http.post("/v1/completions", json=body | {"temperature": 0}).raise_for_status()
        choices = orjson.loads(reply.content)["choices"]
        return [sum(choice["logprobs"]["token_logprobs"][1:-1]) for choice in choices]

    def generate(self, prompts: Sequence[Prompt], draws: Draws) -> list[Stream]:
        with self.streaming(prompts, draws, threading.Event()) as streams:
            return streams

    @contextlib.contextmanager
    def streaming(self, prompts: Sequence[Prompt], draws: Draws, stop: threading.Event) -> Iterator[list[Stream]]:
        """The streams grow meanwhile. It leaves once each has ended, or has had a token after `stop` was set."""
        streams = [Stream() for _ in prompts]

        def follow(number: int) -> None:
            stream, body = streams[number], asdict(draws) | {"prompt": prompts[number], "stream": True}
            if (seed := body.pop("seed")) is not None:
                body["seed"] = seed + number
            for ids in self._new_tokens(body):
                stream.times += [time.perf_counter()] * len(ids)
                stream.ids += ids
                if ids and stop.is_set():
                    return
            if draws.ignore_eos and len(stream.ids) != draws.max_tokens:
                raise RuntimeError(f"Asked for {draws.max_tokens} tokens, but got {len(stream.ids)}.")

        with ThreadPoolExecutor(len(prompts)) as threads:
            followers = [threads.submit(follow, number) for number in range(len(prompts))]
            for follower in followers:
                follower.add_done_callback(lambda done: done.exception() and stop.set())
            try:
                yield streams
            finally:
                for follower in followers:
                    follower.result()

    def _new_tokens(self, body: dict[str, Any]) -> Iterator[list[int]]:
        body |= {"model": self._model, "return_token_ids": True, "cache_salt": uuid.uuid4().hex}
        for event in self._events("/v1/completions", body | {"stream_options": {"include_usage": True}}):
            if ((event.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens"):
                raise RuntimeError("The server used its prefix cache in spite of a new cache_salt.")
            for choice in event["choices"]:
                yield choice["token_ids"] or []

    def _events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._http.stream("POST", path, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    event = orjson.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise RuntimeError(f"The stream failed: {event['error']}")
                    yield event


class LlamaCppServer(OpenAiServer):
    """Through its own route, which gives the ids."""

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        raise UnsupportedError("Its server gives no scores for a prompt.")

    def _new_tokens(self, body: dict[str, Any]) -> Iterator[list[int]]:
        body |= {"n_predict": body["max_tokens"], "min_p": 0, "return_tokens": True, "cache_prompt": False}
        count = 0
        for event in self._events("/completion", body):
            # It sends no event for a token that ends inside a character. -1 stands for those.
            missing = event["tokens_predicted"] - count - len(event["tokens"])
            count = event["tokens_predicted"]
            yield [-1] * missing + event["tokens"]


class CTranslate2:
    """It has no server, so a process in its own environment runs each call as one batch."""

    def __init__(self, python: str, folder: str) -> None:
        command = [python, "-I", str(Path(__file__).with_name("ctranslate2_worker.py")), folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pids = [self._process.pid]

    def close(self) -> None:
        self._process.communicate()

    def score(self, prompts: Sequence[Prompt], top_k: int) -> list[float]:
        """It has no top-k, and so does less than the others."""
        return self._call("score", prompts=prompts)

    def generate(self, prompts: Sequence[Prompt], draws: Draws) -> list[Stream]:
        return [Stream(**stream) for stream in self._call("generate", prompts=prompts, **asdict(draws))]

    def _call(self, method: str, **arguments: object) -> Any:
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError("CTranslate2's process has ended.")
        return json.loads(reply)
