"""`splitfill verify`: asks a cluster and transformers the same questions. common/reference.py is the other side."""

import json
import subprocess
import urllib.error
import urllib.request
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.table import Table

from splitfill._cli.terminal import escaped, stderr, stdout
from splitfill._launch.child import invocation
from splitfill._launch.local import LocalCluster
from splitfill.client import Client
from splitfill.errors import InvalidRequestError, SplitfillError
from splitfill.options import Sampling, ScoreOptions
from splitfill.results import Scores
from splitfill.settings import Assignment, Settings

_PASSAGE = (
    "The lighthouse keeper wrote in her log every evening: the wind, the tide, and the 17 ships that had passed. "
    "In March 1912 the lamp failed twice, so she carried oil up 140 steps and turned the lens by hand until dawn.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\nQuestion: what is 12 times 12? Answer: 144."
)
_TEXTS = [
    _PASSAGE,
    "Hello",
    " two  spaces,\ta tab ",
    "a\n\n1",
    "12345.678",
    "naïve café, 東京, Привет 🙂",
    "don't\r\nI'LL",
]
_MESSAGES = [
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "And another?"},
]
_NEW_TOKENS = 32
# Our error may be this many times transformers' own, or else these, at its largest and on average.
_SLACK, _LARGEST, _MEAN = 4, 1e-3, 1e-4


class Row(NamedTuple):
    check: str
    # None: there is nothing to hold the cluster to.
    passed: bool | None
    detail: str


class Observed(NamedTuple):
    """What the cluster said. The token ids are None without a tokenizer, and a string is the server's complaint."""

    texts: list[list[int]] | None
    chat: list[list[int]] | str | None
    prompt: Scores
    output: Scores
    rescored: Scores
    # The same continuation from the other decode ranks.
    copies: tuple[Scores, ...] = ()


def run(cluster: LocalCluster, prompt_tokens: int) -> bool:
    """Prints the table, and says whether all is well. The two sides take turns, so that each has all the memory."""
    settings = cluster.settings
    if settings.random_weights:
        raise InvalidRequestError("transformers cannot draw the same --random-weights. Leave the flag out.")
    with stderr.status("Running Splitfill ..."), cluster, Client(cluster.grpc_address) as client:
        ours = _observe(client, cluster.http_url, settings, prompt_tokens)
    with stderr.status("Running transformers ..."):
        rows = compare(ours, _ask_transformers(cluster.settings, ours), settings)
    table = Table("Check", "Result", "", box=None)
    for check, passed, detail in rows:
        result, style = {True: ("ok", "green"), False: ("DIFFERS", "bold red"), None: ("note", "yellow")}[passed]
        table.add_row(check, result, escaped(detail), style=style)
    stdout.print(table, soft_wrap=False)
    return all(row.passed is not False for row in rows)


def _observe(client: Client, url: str, settings: Settings, prompt_tokens: int) -> Observed:
    model, random = client.describe(), np.random.default_rng(0)
    longest = min(model.max_model_len, settings.kv_tokens or model.max_model_len)
    new_tokens = min(_NEW_TOKENS, longest // 2) if settings.decode else 1
    length = min(prompt_tokens, longest - new_tokens)
    texts: list[list[int]] | None = None
    chat: list[list[int]] | str | None = None
    if model.has_tokenizer:
        texts = [_tokenize(url, prompt=text) for text in _TEXTS]
        try:
            chat = [_tokenize(url, messages=_MESSAGES)]
        except urllib.error.HTTPError as error:
            chat = str(json.load(error)["error"]["message"])
    # Beyond the passage come its tokens in random order. Repeating it would give scores that are all near zero.
    start = texts[0] if texts else random.integers(model.vocab_size, size=length).tolist()
    prompt = [*start, *random.choice(start[1:] or start, length).tolist()][:length]

    greedy = Sampling(max_tokens=new_tokens, temperature=0, repetition_penalty=1, ignore_eos=True)
    # Requests that come together go to different decode ranks, each of which has its own KV, attention and head.
    prompts = [prompt] * max(1, settings.decode * settings.decode_ranks)
    generation, *others = client.generate_batch(
        prompts, greedy, prompt_scores=ScoreOptions(), output_scores=ScoreOptions()
    )
    copies = tuple(scores for other in others if (scores := other.choices[0].scores) is not None)
    (choice,) = generation.choices
    assert generation.prompt_scores is not None and choice.scores is not None
    client.flush_cache()
    # Behind another prompt, so that its chunks fall elsewhere.
    _, rescored = client.score_batch([prompt[::-1][:37], prompt + choice.token_ids.tolist()])
    return Observed(texts, chat, generation.prompt_scores, choice.scores, rescored, copies)


def _tokenize(url: str, **body: object) -> list[int]:
    request = urllib.request.Request(f"{url}/tokenize", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return list(json.load(reply)["tokens"])


def _ask_transformers(settings: Settings, ours: Observed) -> dict[str, Any]:
    command, environment = invocation("common.reference", Assignment(settings, ""))
    question = {"tokens": ours.rescored.token_ids.tolist(), "texts": ours.texts and _TEXTS, "messages": _MESSAGES}
    child = subprocess.run(command, env=environment, input=json.dumps(question).encode(), stdout=subprocess.PIPE)
    answer = {"error": f"It exited with status {child.returncode}."} if child.returncode else json.loads(child.stdout)
    if "error" in answer:
        raise SplitfillError(f"transformers cannot run {settings.model}, so nothing was compared. {answer['error']}")
    return answer


def compare(ours: Observed, theirs: dict[str, Any], settings: Settings) -> list[Row]:
    exact, rounded, best = (
        np.array(theirs[run][column]) for run, column in [("exact", "own"), ("rounded", "own"), ("exact", "best")]
    )
    scores, split = np.concatenate([ours.prompt.logprobs[1:], ours.output.logprobs]), len(ours.prompt) - 1
    errors, own_errors = np.abs(scores - exact), np.abs(rounded - exact)
    largest, mean = max(_LARGEST, _SLACK * own_errors.max()), max(_MEAN, _SLACK * own_errors.mean())

    def sizes(errors: NDArray[np.float64]) -> str:
        return f"largest {errors.max(initial=0):.1e}, mean {errors.sum() / max(len(errors), 1):.1e}"

    # Two tokens may swap if they are within both their errors of each other.
    strayed = int((best[split:] - exact[split:] > 2 * largest).sum())
    unequal = int((scores != ours.rescored.logprobs[1:]).sum())
    return [
        _token_ids("Token ids", ours.texts, theirs.get("texts"), theirs.get("file texts"), _TEXTS),
        _token_ids("Chat template", ours.chat, theirs.get("chat"), theirs.get("file chat"), ["the conversation"]),
        Row(
            "Prompt scores",
            bool((errors[:split] <= largest).all() and errors.mean() <= mean),
            f"{len(ours.prompt)} tokens; error against {theirs['wider']}: {sizes(errors[:split])}",
        ),
        Row(
            "Continuation",
            bool((errors[split:] <= largest).all() and not strayed),
            f"{len(ours.output) - strayed} of {len(ours.output)} tokens greedy; error: {sizes(errors[split:])}",
        ),
        *([_decode_ranks(ours, best[split:], largest)] if ours.copies else []),
        Row("transformers", None, f"its own error in {theirs['dtype']}: {sizes(own_errors)}"),
        _same_bits(unequal, len(scores), settings),
    ]


def _decode_ranks(ours: Observed, best: NDArray[np.float64], allowed: float) -> Row:
    """A copy may take another token at a near tie. transformers has not seen what follows that."""
    errors = []
    for copy in ours.copies:
        differs = copy.token_ids != ours.output.token_ids
        end = differs.argmax() + 1 if differs.any() else len(copy)
        errors.append(np.abs(copy.logprobs - best)[:end].max())
    error = np.max(errors)
    detail = f"the continuation on {len(errors)} more; error: largest {error:.1e}"
    return Row("Decode ranks", bool(error <= allowed), detail)


def _same_bits(unequal: int, total: int, settings: Settings) -> Row:
    detail = f"{unequal} of {total} scores change when scored again in another batch"
    if settings.same_bits or not unequal:
        return Row("Same bits", not unequal, detail)
    if settings.shard_weights and settings.decode and settings.cp != settings.decode_ranks:
        return Row("Same bits", None, f"{detail}; sharded dense layers round apart when --cp is not --decode-ranks")
    return Row("Same bits", None, f"{detail}; --same-bits requires that none does")


def _token_ids(
    check: str,
    ours: list[list[int]] | str | None,
    theirs: list[list[int]] | None,
    by_file: list[list[int]] | None,
    texts: list[str],
) -> Row:
    if not isinstance(ours, list):
        return Row(check, False, f"only transformers has one. {ours}") if theirs else Row(check, None, "there is none")
    if theirs is None:
        return Row(check, None, "only Splitfill has one, so nothing was compared")
    differing = [index for index in range(len(texts)) if ours[index] != theirs[index]]
    for index in differing:
        if not by_file or ours[index] != by_file[index]:
            return Row(check, False, f"{texts[index][:30]!r} is {ours[index][:20]}, not {theirs[index][:20]}")
    if differing:
        cases = ", ".join(repr(texts[index][:30]) for index in differing)
        return Row(check, None, f"as the tokenizer's files say; transformers departs from them on {cases}")
    return Row(check, True, f"{sum(map(len, ours))} ids are equal")
