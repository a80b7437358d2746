"""A fake model. A position's KV is a digest of all KV before it, and its score is made from that digest,
so a score names its request and its position, and one wrong page or shifted row changes it."""

import numpy as np

from common.protocol.records import Columns

VOCABULARY = 12
EOS = 11
# A prompt token that makes the model compute NaN, and one that kills the process.
NAN_TOKEN, DEADLY_TOKEN = 100, 101
LAYERS = 2
_MODULUS = 2**31 - 1


def kv(context_sum, token, position):
    return (context_sum * 48271 + (token + 1) * 69621 + position * 16807) % _MODULUS


def digests(tokens):
    values = []
    for position, token in enumerate(tokens):
        values.append(kv(sum(values), int(token), position))
    return values


def state(values):
    return sum(values) % _MODULUS


def draw(digest, seed, choice):
    return (digest + 7919 * seed + 104729 * choice) % 1009 % VOCABULARY


def records(columns: Columns, rows):
    """`rows` are pairs: the digest of the position before, and the token."""
    result = np.zeros(len(rows), columns.dtype)
    result["token_ids"] = [token for _, token in rows]
    for offset, name in enumerate(columns.dtype.names[1:]):
        values = np.array([(digest + token + offset) % 2**20 for digest, token in rows])
        result[name] = values if result[name].ndim == 1 else values[:, None]
    return result


def continue_from(tokens, values, sampling, choice, count):
    """The next (digest, token) pairs after a sequence whose KV is `values`."""
    values, rows = list(values), []
    for position in range(len(tokens), len(tokens) + count):
        rows.append((values[-1], draw(values[-1], sampling.seed, choice)))
        values.append(kv(sum(values), rows[-1][1], position))
    return rows
