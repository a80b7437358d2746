"""The router's time and memory for a request just past each limit and one just under it, and /health meanwhile.

python -m benchmarks.limits

The router is a process of its own, whose data is capped by RLIMIT_DATA. The model costs almost nothing.
"""

import argparse
import contextlib
import json
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx
import orjson
import psutil
import tokenizers

from benchmarks.workloads import added_memory
from router.api.http.tokenizing import MAX_TOKENIZED
from router.requests import limits as most
from router.text.json_pieces import MAX_CONTAINERS, MAX_NESTING, MAX_VALUES
from splitfill import LocalCluster, Settings
from splitfill.v1 import inference_pb2 as pb

CONTEXT = 131_072
CAP_BYTES = 3 << 30
REFUSAL_S, REFUSAL_MIB, HEALTH_MS = 2, 200, 250
MODEL = {"model_type": "mistral", "vocab_size": 1100, "hidden_size": 16, "intermediate_size": 16, "sliding_window": 16}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": CONTEXT}
MODEL |= {"num_key_value_heads": 1}
TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"


class Limit(NamedTuple):
    name: str
    most: int
    # From an amount to the route, or gRPC method, and the request.
    request: Callable[[int], tuple[str, bytes]]
    # What is sent to be refused, if not one more.
    past: int = 0
    # Whether the request just under it takes many seconds.
    slow: bool = False


def _post(route: str = "/v1/completions", **body: Any) -> tuple[str, bytes]:
    return route, orjson.dumps({"prompt": [1], "max_tokens": 0} | body if route == "/v1/completions" else body)


def _padded(padding: bytes) -> tuple[str, bytes]:
    return "/v1/completions", b'{"prompt":[1],"max_tokens":0,"metadata":%b}' % padding


def _list(element: bytes, count: int) -> bytes:
    return b"[%b]" % ((element + b",") * count)[:-1]


def _lengths(tokens: int) -> list[int]:
    return [min(CONTEXT, tokens - start) for start in range(0, tokens, CONTEXT)]


def _tokens(tokens: int) -> tuple[str, bytes]:
    prompts = b",".join(_list(b"77", length) for length in _lengths(tokens))
    return "/v1/completions", b'{"max_tokens":0,"prompt":[%b]}' % prompts


def _score(lengths: list[int], **options: Any) -> tuple[str, bytes]:
    prompts = {n: pb.ScoreRequest(prompts=[{"tokens": {"ids": [300] * n}}]).SerializeToString() for n in set(lengths)}
    return "Score", b"".join(map(prompts.__getitem__, lengths)) + pb.ScoreRequest(options=options).SerializeToString()


def _message(size: int) -> tuple[str, bytes]:
    """Filled up with a field that this version does not know."""
    method, request = _score([2])
    filler = pb.ScoreRequest(cache_salt="x" * (size - len(request) - 5)).SerializeToString()
    return method, request + bytes([15 << 3 | 2]) + filler[1:]


def _chat(count: int) -> tuple[str, bytes]:
    return _post("/v1/chat/completions", messages=[{"role": "user", "content": "hi"}] * count, max_tokens=0)


LIMITS = [
    Limit("body", most.MAX_BODY_BYTES, lambda n: _padded(b'"%b"' % (b"x" * (n - len(_padded(b'""')[1]))))),
    Limit("gRPC message", most.MAX_BODY_BYTES, _message),
    Limit("nesting", MAX_NESTING, lambda n: _padded(b"[" * (n - 1) + b"]" * (n - 1))),
    Limit("strings", MAX_CONTAINERS, lambda n: _padded(_list(b'"ab"', n - 3))),
    Limit("arrays and objects", MAX_CONTAINERS, lambda n: _padded(_list(b"{}", n - 3))),
    Limit("values", MAX_VALUES, lambda n: _padded(_list(b"1", n - 1)), slow=True),
    Limit("prompts", most.MAX_PROMPTS, lambda n: _post(prompt=[[1]] * n)),
    Limit(
        "items",
        most.MAX_PROMPTS,
        lambda n: _post("/v1/score", query=[1], items=[[2]] * n, label_token_ids=[3]),
        slow=True,
    ),
    Limit("tokens", most.MAX_TOKENS, _tokens, slow=True),
    Limit("tokens by gRPC", most.MAX_TOKENS, lambda n: _score(_lengths(n)), slow=True),
    Limit("n", most.MAX_CHOICES, lambda n: _post(n=n, max_tokens=1)),
    Limit("prompts × n", most.MAX_SEQUENCES // 128, lambda n: _post(prompt=[[1]] * n, n=128, max_tokens=1), slow=True),
    Limit("top-k", most.MAX_TOP_K, lambda n: _post(logprobs=n, max_tokens=1)),
    Limit("named ids", most.MAX_NAMED_IDS, lambda n: _score([2], named_ids=[1] * n)),
    Limit("scores", most.MAX_SCORES // 256, lambda n: _score([n // 2, n - n // 2], named_ids=range(255)), slow=True),
    Limit("stop strings", most.MAX_STOPS, lambda n: _post(stop=["x"] * n, max_tokens=1)),
    Limit("stop string's length", most.MAX_STOP_CHARS, lambda n: _post(stop="x" * n, max_tokens=1)),
    Limit("cache_salt", most.MAX_SALT_CHARS, lambda n: _post(cache_salt="x" * n)),
    Limit("/tokenize", MAX_TOKENIZED, lambda n: _post("/tokenize", prompt=("12,3" * n)[:n]), slow=True),
    Limit("/detokenize", MAX_TOKENIZED, lambda n: ("/detokenize", b'{"tokens":%b}' % _list(b"77", n))),
    Limit("context: 1.1 MB of text", CONTEXT, lambda n: _post(prompt=("12,3" * n)[:n]), 1_100_000, slow=True),
    Limit(
        "context: 61 MiB of ids",
        CONTEXT,
        lambda n: ("/v1/completions", b'{"max_tokens":0,"prompt":%b}' % _list(b"777", n)),
        16_000_000,
        slow=True,
    ),
    Limit("context: 250,000 messages", CONTEXT // 10, _chat, 250_000, slow=True),
]


@contextlib.contextmanager
def capped_cluster(folder: Path) -> Iterator[tuple[LocalCluster, int]]:
    """With the router's process id. Its budget is the default for a container of that size."""
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["x" * 16] * 2, vocab_size=300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    flags = {"port": 0, "grpc_port": 0, "decode": 0, "kv_tokens": 2 * CONTEXT, "memory_budget_mib": CAP_BYTES >> 22}
    others = set(psutil.Process().children())
    with LocalCluster(Settings(str(folder), device="cpu", random_weights=True, **flags)) as cluster:
        (router,) = (child for child in set(psutil.Process().children()) - others if "router" in child.cmdline())
        router.rlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        yield cluster, router.pid


def outcome(cluster: LocalCluster, route: str, request: bytes) -> str:
    """Reads the whole reply."""
    if route.startswith("/"):
        with httpx.stream("POST", cluster.http_url + route, content=request, timeout=600, trust_env=False) as reply:
            sum(map(len, reply.iter_raw()))
        return {200: "served", 400: "refused", 413: "refused"}.get(reply.status_code, str(reply.status_code))
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            sum(map(len, channel.unary_stream(f"/splitfill.v1.Inference/{route}")(request)))
        except grpc.RpcError as error:
            invalid = error.code() is grpc.StatusCode.INVALID_ARGUMENT or "larger than max" in error.details()
            return "refused" if invalid else error.code().name
    return "served"


def measure(cluster: LocalCluster, router: int, route: str, request: bytes) -> tuple[str, float, float, float]:
    """The outcome, its seconds, the router's added MiB, and the slowest /health in ms."""
    done, waits = threading.Event(), [0.0]

    def probe() -> None:
        while not done.wait(0.01):
            waits.append(http.get("/health").raise_for_status().elapsed.total_seconds())

    with httpx.Client(base_url=cluster.http_url, timeout=60, trust_env=False) as http:
        prober, added_mib, start = threading.Thread(target=probe), added_memory([router]), time.perf_counter()
        prober.start()
        result, seconds = outcome(cluster, route, request), time.perf_counter() - start
        done.set()
        prober.join()
    return result, seconds, added_mib(), 1e3 * max(waits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="Only these limits.")
    chosen = [limit for limit in LIMITS if limit.name in (parser.parse_args().names or [limit.name])]
    # Refusals first, while the router has no freed memory that would hide what they take.
    cases = [(limit, limit.past or limit.most + 1, "refused") for limit in chosen]
    cases += [(limit, limit.most, "served") for limit in chosen]
    misses = 0
    with tempfile.TemporaryDirectory() as temporary, capped_cluster(Path(temporary)) as (running, pid):
        for limit, amount, wanted in cases:
            got, took_s, mib, health_ms = measure(running, pid, *limit.request(amount))
            cheap = wanted == "served" or (took_s <= REFUSAL_S and mib <= REFUSAL_MIB)
            misses += (missed := not (got == wanted and cheap and health_ms <= HEALTH_MS))
            figures = f"{took_s:7.2f} s {mib:6.0f} MiB   /health {health_ms:4.0f} ms"
            print(f"{limit.name:26} {got:8} {figures}{'   MISSED' * missed}", flush=True)
    sys.exit(bool(misses))
