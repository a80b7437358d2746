"""What a request may hold at most."""

import math

from splitfill.errors import InvalidRequestError

MAX_BODY_BYTES = 64 << 20
MAX_PROMPTS = 4096
# Over all of a request's prompts.
MAX_TOKENS = 1 << 24
# Over all the windows of a request's documents, which may overlap.
MAX_WINDOW_TOKENS = 1 << 26
MAX_CHOICES = 128
# Prompts × n.
MAX_SEQUENCES = 1 << 16
MAX_TOP_K = 1024
MAX_NAMED_IDS = 4096
# Positions × (1 + top_k + named ids), over all of a request's prompts and choices.
MAX_SCORES = 1 << 25
# In all of a request's sampling masks. It can only be checked as they come.
MAX_MASK_IDS = 1 << 26
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 128
MAX_SALT_CHARS = 1024
# In memory: a job, an id in a set or dictionary, and a short string in a list.
JOB_BYTES, ENTRY_BYTES, STRING_BYTES = 1024, 128, 64


def within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} is {value}; it must be {bounds}.")


def check_salt(salt: str) -> None:
    within("The length of cache_salt", len(salt), 0, MAX_SALT_CHARS)
