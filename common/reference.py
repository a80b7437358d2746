"""The side of `splitfill verify` that runs transformers. It reads a question as JSON, and writes its answer as JSON."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from common.checkpoint.config import read_config
from common.checkpoint.files import Files, read_text
from splitfill.settings import Assignment, Settings


class _AsFloat64(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.double()


def _tokenized(settings: Settings, texts: list[str], messages: list[dict[str, str]]) -> dict[str, Any]:
    """Also by the files alone, since transformers' classes rebuild a pipeline that may differ from tokenizer.json's."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        settings.model, config=_config(settings), revision=settings.revision, trust_remote_code=False
    )
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template).expanduser())
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    answer = {
        "texts": [tokenizer.encode(text) for text in texts],
        "chat": [tokenizer.encode(chat, add_special_tokens=False)] if chat else None,
    }
    if path := (files := Files(settings.model, settings.revision)).find("tokenizer.json"):
        file, stated = tokenizers.Tokenizer.from_str(read_text(path)), files.json("tokenizer_config.json") or {}
        file.no_truncation()
        file.no_padding()
        sample = file.encode("a")
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        before, after = (
            ids if stated.get(f"add_{end}_token") is None else [token] * stated[f"add_{end}_token"]
            for end, token, ids in [
                ("bos", tokenizer.bos_token_id, sample.ids[: own[0]]),
                ("eos", tokenizer.eos_token_id, sample.ids[own[-1] + 1 :]),
            ]
        )
        answer["file texts"] = [before + file.encode(text, add_special_tokens=False).ids + after for text in texts]
        answer["file chat"] = [file.encode(chat, add_special_tokens=False).ids] if chat else None
    return answer


def _config(settings: Settings) -> Any:
    return read_config(settings.model, Files(settings.model, settings.revision).json("config.json") or {})[0]


def _load(settings: Settings, dtype: torch.dtype) -> Any:
    config = _config(settings)
    given: dict[str, Any] = {"config": config, "revision": settings.revision, "trust_remote_code": False}
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    # Its fused attention leaves out soft caps, and its fused experts take no float64.
    return auto.from_pretrained(
        settings.model, dtype=dtype, attn_implementation="eager", experts_implementation="eager", **given
    )


@torch.no_grad()
def _scores(model: Any, tokens: list[int]) -> dict[str, list[float]]:
    """Of every token but the first: its logprob, and the best one in its place."""
    ids = torch.tensor(tokens, device=model.device)
    own, best = [], []
    for logits, token in zip(model(input_ids=ids[None], use_cache=False).logits[0], ids[1:], strict=False):
        logprobs = logits.double().log_softmax(0)
        own.append(float(logprobs[token]))
        best.append(float(logprobs.max()))
    return {"own": own, "best": best}


def _scored(settings: Settings, tokens: list[int]) -> dict[str, Any]:
    """In the type that the cluster used, and in a wider one, which stands for the truth."""
    on_card = settings.device != "cpu" and torch.cuda.is_available()
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if on_card else "float32"
    model = _load(settings, getattr(torch, dtype)).to("cuda" if on_card else "cpu")
    rounded = _scores(model, tokens)
    if dtype == "float32":
        for module in list(model.modules()):  # each weight is widened as it is used, so memory does not double
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, _AsFloat64(), unsafe=True)
    else:
        del model
        model = _load(settings, torch.float32)
    wider = "float64" if dtype == "float32" else "float32"
    return {"dtype": dtype, "rounded": rounded, "wider": wider, "exact": _scores(model, tokens)}


def main() -> None:
    settings, question = Assignment.from_json(sys.argv[1]).settings, json.load(sys.stdin)
    transformers.logging.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer = _scored(settings, question["tokens"])
            if question["texts"]:
                answer |= _tokenized(settings, question["texts"], question["messages"])
    except Exception as error:  # transformers raises errors of many kinds
        answer = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
