"""What a request's parts take in memory, in bytes, rounded up from measurements on CPython."""

from collections.abc import Sequence

from common.protocol.records import Columns
from router.requests.validation import Prepared

# A call's tasks, connection and buffers.
CALL_BYTES = 16 << 10
# What a byte of a usual body becomes once it is parsed and tokenized.
GROWTH = 16
# Few choices run to their limit, so only this many tokens of each are charged before they come.
RESERVED_TOKENS = 1024
_PROMPT_BYTES, _CHOICE_BYTES = 4 << 10, 2 << 10
_TOKEN_TEXT_BYTES = 80
# A sampling mask's object. Its contents are charged as they come.
_MASK_BYTES = 48
# A reply is rendered and sent in pieces.
_PIECE_BYTES = 4 << 20


def results_bytes(prepared: Sequence[Prepared]) -> int:
    """The requests in the dispatcher, their results, and the piece of the reply that is on its way."""
    fixed = results = 0
    for each in prepared:
        job = each.job
        fixed += _PROMPT_BYTES + each.choices * _CHOICE_BYTES
        results += len(job.scored_prompt) * _record_bytes(job.prompt_scoring.columns) + 8 * len(each.prompt_texts or ())
        results += reserved_tokens(each) * output_token_bytes(each)
    return fixed + results + min(results, _PIECE_BYTES)


def reserved_tokens(prepared: Prepared) -> int:
    return len(prepared.job.choices) * min(prepared.job.sampling.max_tokens, RESERVED_TOKENS)


def output_token_bytes(prepared: Prepared) -> int:
    return _record_bytes(prepared.job.output_scoring.columns) + (_TOKEN_TEXT_BYTES if prepared.new_text else 0)


def _record_bytes(columns: Columns) -> int:
    """An assembler grows by doubling, and what was read from its earlier arrays keeps them."""
    return 3 * (columns.dtype.itemsize + 1) + _MASK_BYTES * columns.mask
