"""Random requests, read through the production reader and checked against a slow, obvious twin."""

from contextlib import suppress
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np

from common.protocol.jobs import PROMPT, Job, Lease, Sampling, Scoring
from common.protocol.records import Columns
from router.fleet.request import Request
from router.requests.reading import Reader, Span
from router.text.output_text import OutputText
from tests.simulation import model

LONGEST = 48
_LETTERS = SimpleNamespace(token_bytes=[bytes([ord("a") + token]) for token in range(model.VOCABULARY)], special=set())
_COLUMNS = [Columns(), Columns(True), Columns(True, rank=True, top_k=2), Columns(True, entropy=True, named=1)]


def _scoring(random, start, stop):
    columns = random.choice(_COLUMNS)
    named = np.zeros((1, columns.named), np.int32)
    return Scoring(columns, random.choice([start, random.randint(start, stop)]), named_ids=named)


def random_job(random, number, earlier, special_token=None):
    """Many prompts are the next turn of an earlier one, or branch off it or its output at any offset."""
    stem, before, salt = [], None, random.choice(["", "", "", "tenant"])
    if earlier and random.random() < 0.7:
        before = random.choice([earlier[-1], random.choice(earlier)])
        stem = before.job.tokens.tolist() + (before.output(random) if random.random() < 0.7 else [])
        salt = before.job.cache_salt if random.random() < 0.6 else salt
    stem = [token for token in stem[: random.choice([random.randint(0, 30), 30])] if token < model.VOCABULARY]
    fresh = random.choice([0, 1, 2, random.randint(1, 30)])
    tokens = (stem + [random.randrange(model.VOCABULARY) for _ in range(fresh)])[:30] or [0]
    max_tokens = random.choice([0, 0, 1, 2, random.randint(3, LONGEST - 32)])
    if stem and before.job.sampling.max_tokens > 1 and random.random() < 0.6:  # a conversation goes on generating
        max_tokens = random.randint(2, LONGEST - 32)
    if special_token:
        tokens.insert(random.randrange(len(tokens)), special_token)
        max_tokens = max(max_tokens, 1)
    # Large sets of stop ids are sent once, so some jobs share theirs with an earlier one.
    stop_ids = frozenset(random.choice([[], [model.EOS], [model.EOS, *range(200, 240)], range(200, 240)]))
    if earlier and random.random() < 0.3:
        stop_ids = random.choice(earlier).job.sampling.stop_ids
    return Job(
        Lease(f"request-{number:03}", 0),
        np.array(tokens, np.int32),
        len(tokens),
        tuple(range(random.choice([1, 1, 2, 5]))) if max_tokens else (),
        Sampling(max_tokens, random.randint(0, max_tokens // 2), stop_ids, seed=random.randrange(100)),
        _scoring(random, 0, len(tokens)),
        _scoring(random, len(tokens), len(tokens)),
        arrival_s=number,
        cache_salt=salt,
    )


class Client:
    def __init__(self, job, stop, dispatcher):
        self.job, self.stop, self.dispatcher = job, stop, dispatcher
        self.request = Request(job, self._on_change)
        new_text = (lambda: OutputText(_LETTERS, [stop], False)) if stop else None
        self.reader = Reader(self.request, len(job.choices), None, new_text, dispatcher.stop_choice)
        self.parts, self.unread, self.gone = [], False, False
        self.changes = 0  # choices that more than one version made
        # No result may be older than the last update that its router knew of.
        self.least_stamp = dispatcher.fleet.ledger.weights.stamp

    def _on_change(self, _):
        self.unread = not self.gone

    def read(self):
        assert not self.reader.done, "a request went on after its end"
        self.unread = False
        self.parts += self.reader.read()
        if self.reader.done or self.request.error:
            self.leave()

    def leave(self):
        self.gone, self.unread = True, False
        self.dispatcher.remove(self.request)

    def output(self, random):
        """What one of its choices says if nothing stops it. Decode may have come further than the client."""
        job = self.job
        values, choice = model.digests(job, job.tokens), random.choice(job.choices or [0])
        return [token for _, token in model.continue_from(job, values, choice, job.sampling.max_tokens)]

    def check(self):
        """Whatever was read is right and in order. A request that ended well has all of it."""
        job, done = self.job, self.reader.done
        spans = [part for part in self.parts if isinstance(part, Span)]
        tokens, values = job.tokens.tolist(), model.digests(job, job.tokens)
        output_tokens, first_versions = 0, []
        for choice in job.choices:
            rows, reason = self._expected_output(values, choice)
            own = [span for span in spans if span.choice == choice]
            versions, columns = [span.version for span in own for _ in span.records], job.output_scoring.columns
            reasons = [span.finish_reason for span in own if span.finish_reason]
            if reasons == ["abort"]:
                rows, reason = rows[: len(versions)], "abort"
            expected = [
                model.records(columns, [row], model.mark_of(version)).tobytes() if columns.logprob else (row[1],)
                for row, version in zip(rows, chain(versions, repeat("")), strict=False)
            ]
            self._compare(own, expected, len(tokens))
            assert reasons == [reason] or (not done and not reasons)
            assert all(int(each.partition("+")[0].partition("#")[2] or 0) >= self.least_stamp for each in versions)
            assert all(each.partition("+")[2][:1] == job.adapter for each in versions)
            output_tokens += len(rows)
            first_versions += [version for _, _, version in self.request.versions[choice].runs(len(tokens), 99)[:1]]
            self.changes += len(set(versions)) > 1
        self._check_prompt([span for span in spans if span.choice == PROMPT], values, first_versions)
        usages = [part for part in self.parts if not isinstance(part, Span)]
        assert len(usages) == done, "a request must end exactly once"
        if done:
            assert usages[0] is self.parts[-1] and usages[0].output_tokens == output_tokens
            assert usages[0].cached_tokens <= len(tokens)

    def _check_prompt(self, spans, values, first_versions):
        """All its scores have one version: that of a first output, if there is any."""
        job, tokens = self.job, self.job.tokens.tolist()

        def expected(version):
            prompt = [(token,) for token in tokens]
            for position in job.scored_prompt:
                row = values[position - 1], tokens[position]
                record = model.records(job.prompt_scoring.columns, [row], model.mark_of(version))
                prompt[position] = record.tobytes() if position else "null"
            return prompt

        *others, last = set(first_versions) or [self.request.weight_version]
        for version in others:
            with suppress(AssertionError):
                return self._compare(spans, expected(version), 0)
        return self._compare(spans, expected(last), 0)

    def _expected_output(self, values, choice):
        sampling, text = self.job.sampling, ""
        rows = model.continue_from(self.job, values, choice, sampling.max_tokens)
        for count, (_, token) in enumerate(rows, 1):
            text += _LETTERS.token_bytes[token].decode()
            if count > sampling.min_tokens and (token in sampling.stop_ids or (self.stop and text.endswith(self.stop))):
                return rows[:count], "stop"
        return rows, "length"

    def _compare(self, spans, expected, start):
        got = []
        for span in spans:
            assert span.start == start + len(got), "every position must come once, in order"
            for record in span.records:
                if len(record) == 1:
                    got.append((int(record["token_ids"]),))
                else:
                    got.append("null" if np.isnan(record["logprobs"]) else record.tobytes())
        assert got == (expected if self.reader.done else expected[: len(got)]), f"{self.request.id} got wrong results"
