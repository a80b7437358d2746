"""Reading HTTP replies as a strict client would."""

import json

import numpy as np

from tests.support import oracle


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def ok(response):
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *payloads, last, end = response.text.split("\n\n")
    assert (last, end) == ("data: [DONE]", "")
    return [strict_json(payload.removeprefix("data: ")) for payload in payloads]


def refusal(response, status=400):
    """The message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def joined(whole, piece):
    """Adds a streamed piece to those before it: texts and lists grow, and anything else is replaced."""
    if isinstance(whole, dict) and isinstance(piece, dict):
        return whole | {name: joined(whole.get(name), value) for name, value in piece.items()}
    if isinstance(whole, str | list) and piece is not None:
        return whole + piece
    return whole if piece is None else piece


def joined_choices(chunks):
    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            assert not choices.get(choice["index"], {}).get("finish_reason"), "a choice went on after its end"
            choices[choice["index"]] = joined(choices.get(choice["index"]), choice)
    for choice in choices.values():
        spans = choice.get("weight_versions", [])
        for at in range(len(spans) - 1, 0, -1):  # an event has the spans of its own tokens
            if (spans[at - 1]["version"], spans[at - 1]["end"]) == (spans[at]["version"], spans[at]["start"]):
                spans[at - 1]["end"] = spans.pop(at)["end"]
    return [choices[index] for index in sorted(choices)]


def assert_alike(left, right):
    """Equal, but for rounding in floats."""
    if isinstance(left, float):
        assert abs(left - right) <= oracle.TOLERANCE
    elif isinstance(left, dict):
        assert left.keys() == right.keys()
        for name in left:
            assert_alike(left[name], right[name])
    elif isinstance(left, list):
        for pair in zip(left, right, strict=True):
            assert_alike(*pair)
    else:
        assert left == right


def true_logprobs(model, tokens, temperature=1.0):
    """Row p is the distribution of the token at position p. The last row follows the sequence."""
    rows = (oracle.logits(model, tokens) / temperature).log_softmax(-1).double().numpy()
    return np.vstack([np.full_like(rows[:1], np.nan), rows])


def true_scores(model, tokens, temperature=1.0):
    rows = true_logprobs(model, tokens, temperature)
    return [None, *(float(rows[position, token]) for position, token in enumerate(tokens) if position)]


def assert_prompt_logprobs(entries, model, prompt, top_k, first=1):
    """vLLM's shape, with what trainers rely on: the actual token first, and each rank up to k once."""
    assert entries[:first] == [None] * first
    for entry, token, row in zip(entries[first:], prompt[first:], true_logprobs(model, prompt)[first:-1], strict=True):
        assert next(iter(entry)) == str(token)
        ids, values = list(map(int, entry)), [each["logprob"] for each in entry.values()]
        assert np.abs(values - row[ids]).max() <= oracle.TOLERANCE
        ranks = [each["rank"] for each in entry.values()]
        assert sorted(ranks)[:top_k] == list(range(1, top_k + 1))
        assert len(entry) == top_k + (ranks[0] > top_k)
        assert np.abs(values - np.sort(row)[np.negative(ranks)]).max() <= oracle.TOLERANCE
