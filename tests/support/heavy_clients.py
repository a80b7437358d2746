"""Clients that cost a server memory: they read slowly, stall an upload, or ask for as much as the limits allow.

Each action takes a source of randomness, checks what it got, and returns a name for how it ended.
"""

import socket
import time
from contextlib import suppress

import numpy as np
import orjson

from splitfill import OverloadedError, Sampling, ScoreOptions
from tests.support import oracle
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.streams import assert_same, joined

# From the limits in docs/operations.md.
BODY_BYTES, PROMPTS, CHOICES, NAMED_IDS = 64 << 20, 4096, 128, 4096
_MOST_REFUSALS = 200


def with_retries(action, counts):
    """A full server may refuse a request, but not for ever."""
    for _ in range(_MOST_REFUSALS):
        try:
            return action()
        except OverloadedError:
            counts["refused"] += 1
            time.sleep(1)
    raise AssertionError(f"a request was refused {_MOST_REFUSALS} times in a row")


class SlowReader:
    """Reads 5 MB of scores with long breaks, or leaves them unread and hangs up."""

    def __init__(self, cluster):
        self._client = cluster.client
        self._alone = joined(self._stream())

    def _stream(self):
        sampling = Sampling(max_tokens=60, n=32, seed=1, ignore_eos=True)
        return self._client.stream([1, 2, 3], sampling, output_scores=ScoreOptions(top_k=VOCAB_SIZE))

    def run(self, chance):
        stream, updates = self._stream(), []
        for _ in range(3):
            updates.append(next(stream))
            time.sleep(chance.uniform(1, 4))
        if chance.random() < 0.3:
            stream.close()
            return "left unread"
        assert_same(joined([*updates, *stream]), self._alone)
        return "read slowly"


def stall_an_upload(cluster, chance):
    """Sends most of a large body and then nothing. The server may refuse it or hang up, but must not serve it."""
    url, answer = cluster.http.base_url, b""
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.host}\r\nContent-Type: application/json\r\n"
    with socket.create_connection((url.host, url.port), chance.uniform(5, 15)) as connection:
        with suppress(ConnectionError, TimeoutError):
            connection.sendall(f"{head}Content-Length: {60 << 20}\r\n\r\n".encode() + b" " * (59 << 20))
        with suppress(ConnectionError, TimeoutError):
            answer = connection.recv(12)
    assert not answer or answer.startswith(b"HTTP/1.1 4"), answer
    return "stalled"


class MaximalRequests:
    """Each is at one of the limits, and must give what it gave on an undisturbed cluster."""

    def __init__(self, cluster):
        self._cluster = cluster
        kinds = self._largest_body, self._most_prompts, self._most_choices, self._most_named_ids
        self._alone, self._turn = [(kind, kind()) for kind in kinds], 0

    def run(self, _):
        kind, alone = self._alone[self._turn % len(self._alone)]
        np.testing.assert_allclose(kind(), alone, atol=oracle.TOLERANCE, rtol=0)
        self._turn += 1
        return kind.__name__.replace("_", " ").strip()

    def _largest_body(self):
        body = orjson.dumps({"prompt": [1, 2, 3], "max_tokens": 0, "echo": True, "logprobs": 0}).ljust(BODY_BYTES)
        reply = self._cluster.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
        if reply.status_code == 429:
            raise OverloadedError(reply.text)
        return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1:]

    def _most_prompts(self):
        """They share a bias for every token."""
        bias = {token: token % 7 for token in range(VOCAB_SIZE)}
        prompts = [divmod(number, 100) for number in range(PROMPTS)]
        results = self._cluster.client.generate_batch(prompts, Sampling(max_tokens=1, seed=2, logit_bias=bias))
        return [result.choices[0].token_ids for result in results]

    def _most_choices(self):
        result = self._cluster.client.generate([4, 5], Sampling(max_tokens=8, n=CHOICES, seed=3, ignore_eos=True))
        return [choice.token_ids for choice in result.choices]

    def _most_named_ids(self):
        options = ScoreOptions(start=1, top_k=VOCAB_SIZE, named_ids=[at % VOCAB_SIZE for at in range(NAMED_IDS)])
        results = self._cluster.client.score_batch([oracle.random_prompt(400, seed) for seed in range(4)], options)
        return [np.column_stack([scores.named_logprobs, scores.top_logprobs]) for scores in results]
