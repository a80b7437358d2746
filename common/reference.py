"""The side of `splitfill verify` that runs transformers. It reads a question as JSON, and writes its answer as JSON."""

import contextlib
import json
import sys
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from common.checkpoint.files import Files
from splitfill.settings import Assignment, Settings


class _AsFloat64(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.double()


def _tokenized(settings: Settings, texts: list[str], messages: list[dict[str, str]]) -> dict[str, Any]:
    """Also by tokenizer.json alone, since transformers' classes rebuild a pipeline that may differ from the file's."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        settings.model, revision=settings.revision, trust_remote_code=False
    )
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    answer = {
        "texts": [tokenizer.encode(text) for text in texts],
        "chat": [tokenizer.encode(chat, add_special_tokens=False)] if chat else None,
    }
    if path := Files(settings.model, settings.revision).find("tokenizer.json"):
        file = tokenizers.Tokenizer.from_file(str(path))
        file.no_truncation()
        file.no_padding()
        answer["file texts"] = [file.encode(text).ids for text in texts]
        answer["file chat"] = [file.encode(chat, add_special_tokens=False).ids] if chat else None
    return answer


def _load(settings: Settings, dtype: torch.dtype) -> Any:
    given: dict[str, Any] = {"revision": settings.revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(settings.model, **given)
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
