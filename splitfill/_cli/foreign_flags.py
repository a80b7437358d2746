"""The flags by which vLLM and SGLang spread a model over cards, and what to write here instead."""

from collections.abc import Sequence
from itertools import pairwise

_SHARDED = "--cp {n} --decode-ranks {n} --shard-weights"
_EQUIVALENTS = {
    "--tp -tp --tp-size --tensor-parallel-size": f"To spread a model over cards, give `{_SHARDED}`.",
    "--pp -pp --pp-size --pipeline-parallel-size": f"To divide each layer's weights instead, give `{_SHARDED}`.",
    "--ep -ep --ep-size --expert-parallel-size --enable-expert-parallel": f"To divide the experts, give `{_SHARDED}`.",
    "--enable-dp-attention": f"With `{_SHARDED}`, each decode rank attends to its own requests.",
    "--dp -dp --dp-size --data-parallel-size": "For copies of the model, give `--prefill {n} --decode {n}` to `serve`. "
    f"For data-parallel attention over divided experts, give `{_SHARDED}`.",
}


def advice(command: str, arguments: Sequence[str]) -> str | None:
    """About the first of those flags among the arguments, if any."""
    for argument, following in pairwise([*arguments, ""]):
        flag, _, value = argument.partition("=")
        for spellings, equivalent in _EQUIVALENTS.items():
            if flag.replace("_", "-") in spellings.split():
                count = value or following
                roles = " `splitfill prefill` takes --cp, and `splitfill decode` takes --decode-ranks."
                return (
                    f"Splitfill has no {flag}. {equivalent.format(n=count if count.isdecimal() else 'N')}"
                    f"{roles if command in ('router', 'prefill', 'decode') else ''} "
                    "Prefill and decode each hold a copy of the weights; "
                    "`splitfill plan MODEL --cards N --card-memory 141GB` finds a layout."
                )
    return None
