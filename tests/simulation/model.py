"""A fake model. A position's KV is a digest of its salt and all KV before it, and its score is made from that
digest, so a score names its request and its position, and one wrong page or shifted row changes it. Weights and
adapters shift the scores alone, so that a choice has the same tokens wherever an update falls."""

import zlib

import numpy as np

from common.protocol.records import Columns

VOCABULARY = 12
EOS = 11
# A prompt token that makes the model compute NaN, and one that kills the process.
NAN_TOKEN, DEADLY_TOKEN = 100, 101
LAYERS = 2
_MODULUS = 2**31 - 1


def digests(job, tokens, before=()):
    """The KV of a sequence: `before`, and then that of `tokens`."""
    values, total = list(before), sum(before) + zlib.crc32(job.cache_salt.encode())
    for position, token in enumerate(tokens, len(values)):
        values.append((total * 48271 + (int(token) + 1) * 69621 + position * 16807) % _MODULUS)
        total += values[-1]
    return values


def state(values):
    return sum(values) % _MODULUS


def draw(digest, seed, choice):
    """A third of the seeds mostly draw one token, so that drafts stand."""
    noise = (digest + 7919 * seed + 104729 * choice) % 1009
    return seed % 5 if seed % 3 == 0 and noise % 7 else noise % VOCABULARY


def mark(weights, adapter):
    return zlib.crc32(f"{weights}+{adapter}".encode())


def mark_of(version):
    """Updates are named DIGEST#STAMP."""
    label, _, adapter = version.partition("+")
    return mark(label.partition("#")[0] if "#" in label else "", adapter)


def records(columns: Columns, rows, mark):
    """`rows` are pairs: the digest of the position before, and the token."""
    result = np.zeros(len(rows), columns.dtype)
    result["token_ids"] = [token for _, token in rows]
    for offset, name in enumerate(columns.dtype.names[1:]):
        values = np.array([(digest + token + offset + mark) % 2**20 for digest, token in rows])
        result[name] = values if result[name].ndim == 1 else values[:, None]
    return result


def continue_from(job, values, choice, count):
    """The next (digest, token) pairs after a sequence whose KV is `values`."""
    rows = []
    for _ in range(count):
        rows.append((values[-1], draw(values[-1], job.sampling.seed, choice)))
        values = digests(job, [rows[-1][1]], values)
    return rows
