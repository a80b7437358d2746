"""What a request gets from the checkpoint's generation config, where it says nothing itself."""

import logging
import math
from typing import Any

from common.checkpoint import Checkpoint
from router.requests.sampling import SAMPLING_RANGES
from splitfill.errors import StartupError

# What transformers' generate() obeys and a server does not, with the values at which they do nothing.
_NOT_APPLIED: dict[str, tuple[object, ...]] = {
    "do_sample": (True,),
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("stop_strings", "begin_suppress_tokens", "bad_words_ids"), ([],)),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "dola_layers"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("top_h", "max_time", "watermarking_config"), ()),
}

logger = logging.getLogger(__name__)


def read_defaults(checkpoint: Checkpoint, tokenizer_eos: int | None) -> dict[str, Any]:
    config = checkpoint.generation_config
    defaults = {name: config[name] for name in (*SAMPLING_RANGES, "max_new_tokens") if name in config}
    for name, value in defaults.items():
        _, low, high = SAMPLING_RANGES.get(name, (1, 1, math.inf))
        whole = name in ("top_k", "max_new_tokens")
        if not isinstance(value, int | float) or not low <= value <= high or (whole and value % 1):
            kind = "a whole number" if whole else "a number"
            raise StartupError(f"generation_config.json has {name} {value!r}. Give {kind} from {low} to {high}.")
        defaults[name] = int(value) if whole else value
    if suppressed := _token_ids(checkpoint, "suppress_tokens"):
        defaults["suppress_tokens"] = suppressed
    if checkpoint.denoising:  # its max_new_tokens is one canvas, and the others have no meaning
        defaults = {}
    if names := [name for name, neutral in _NOT_APPLIED.items() if config.get(name) not in (None, *neutral)]:
        message = (
            "The generation config of %s sets %s, which only transformers' generate() applies. Splitfill does not."
        )
        logger.warning(message, checkpoint.name, ", ".join(names))
    eos = _token_ids(checkpoint, "eos_token_id") + ([] if tokenizer_eos is None else [tokenizer_eos])
    return defaults | {"eos_token_id": eos}


def _token_ids(checkpoint: Checkpoint, name: str) -> list[int]:
    given = checkpoint.generation_config.get(name, [])
    ids = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"generation_config.json has {name} {given!r}. Give a token id, or a list of them.")
    return [token for token in ids if 0 <= token < checkpoint.vocab_size]
