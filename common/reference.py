"""The side of `splitfill verify` that runs transformers. It reads a question as JSON, and writes its answer as JSON."""

import contextlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.modeling_utils import load_state_dict

from common.checkpoint.config import read_config
from common.checkpoint.files import Files, read_text
from splitfill.settings import Assignment, Settings


class _AsFloat64(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.double()


def _tokenized(settings: Settings, texts: list[str], messages: list[dict[str, str]]) -> dict[str, Any]:
    """By transformers, and by tokenizer.json alone: transformers rebuilds the pipeline, and its ids may differ."""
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


def _scaled(codes: Tensor, scales: Tensor, blocks: list[list[int]]) -> Tensor:
    """`blocks` are the config's. Where none of them gives the scales' shape, a scale is a row's or the matrix's."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))
    rows, columns = codes.shape[-2:]
    for height, width in blocks:
        if scales.shape[-2:] == (-(-rows // height), -(-columns // width)):
            return codes.float() * scales[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]
    return codes.float() * scales


def _multiplied_out(paths: Iterable[Path], quantization: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """Dequantises a checkpoint without the engine's code, since that is what is being verified.

    transformers' own way fails on a last block that is cut short, or stretches the others, and it rounds the weights
    of compressed-tensors to the type of their scales.
    """
    groups = quantization.get("config_groups") or {}
    stated = [quantization, *(group.get("weights") or {} for group in groups.values())]
    blocks = [own[key] for own in stated for key in ("weight_block_size", "block_structure") if own.get(key)]
    blocks += [[1, own["group_size"]] for own in stated if (own.get("group_size") or 0) > 0]
    suffix = "_scale_inv" if quantization["quant_method"] == "fp8" else "_scale"
    tensors = {name: tensor for path in paths for name, tensor in load_state_dict(path).items()}
    for name in [name for name in tensors if name.removesuffix("_packed") + suffix in tensors]:
        codes, whole = tensors.pop(name), name.removesuffix("_packed")
        if name != whole:  # eight int4 codes in a word, each stored plus 8
            codes = (codes[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(-2) - 8
            tensors.pop(whole + "_shape", None)
        tensors[whole] = _scaled(codes, tensors.pop(whole + suffix), blocks).to(dtype)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".input_scale")}


def _load(settings: Settings, dtype: torch.dtype) -> Any:
    """Dequantised, as we serve it. Otherwise transformers would quantise activations too, or fetch kernels."""
    config = _config(settings)
    stated = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind: Any = (causal if type(config) in causal else transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)[type(config)]
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    # Its fused attention leaves out soft caps, and its fused experts take no float64.
    given = {"config": config, "dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    if quantization := next(filter(None, stated), None):
        if quantization["quant_method"] != "mxfp4":
            weights = _multiplied_out(Files(settings.model, settings.revision).weights, quantization, dtype)
            return kind.from_pretrained(None, state_dict=weights, **given)
        config.quantization_config = quantization | {"dequantize": True}
    return kind.from_pretrained(settings.model, revision=settings.revision, trust_remote_code=False, **given)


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
