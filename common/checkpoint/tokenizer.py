"""A checkpoint's tokenizer and chat templates, through transformers."""

import hashlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from common.checkpoint.files import Files, read_text
from splitfill.errors import StartupError

_PIPELINE = "tokenizer.json"
# What transformers can build a pipeline from.
_VOCABULARIES = (
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")

logger = logging.getLogger(__name__)


def tokenizer_digest(files: Files) -> str:
    digests = [(name, hashlib.sha256(path.read_bytes()).digest()) for name, path in _paths(files).items()]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16] if digests else "none"


def read_tokenizer(files: Files) -> Any:
    """transformers' tokenizer, or None for a checkpoint that can only be served by token ids."""
    if not (paths := _paths(files)):
        return None
    stated, has_pipeline = files.json("tokenizer_config.json") or {}, _PIPELINE in paths
    try:
        if not has_pipeline and "auto_map" in stated:  # a guess at what that code does would give other ids
            raise ValueError("its tokenizer is Python code in the checkpoint, which Splitfill never runs")
        tokenizer = _load(paths | _found(files, "config.json"))
        _add_stated_ends(tokenizer, stated)
        _check_added_tokens(tokenizer.backend_tokenizer, stated)
    except StartupError:
        raise
    except Exception as error:  # the libraries raise errors of many kinds
        cause = " ".join(str(error).split()).rstrip(".")
        if has_pipeline:
            raise StartupError(
                f"Cannot build a tokenizer from {', '.join(paths)} of {files.name}: {cause}. "
                "Fix the file, or download it again."
            ) from None
        logger.warning("%s takes token ids only. It has no tokenizer.json, and: %s.", files.name, cause)
        return None
    if not tokenizer.chat_template:  # some multimodal models keep it with their processor
        tokenizer.chat_template = (files.json("chat_template.json") or {}).get("chat_template")
    return tokenizer


def _paths(files: Files) -> dict[str, Path]:
    vocabulary = _found(files, _PIPELINE) or _found(files, *_VOCABULARIES)
    return vocabulary and vocabulary | _found(files, *_SETTINGS, *_TEMPLATES)


def _found(files: Files, *names: str) -> dict[str, Path]:
    return {name: path for name in names if (path := files.find(name))}


def _load(paths: dict[str, Path]) -> Any:
    """transformers gets a copy of the files in plain UTF-8, and so sees neither the hub nor a checkpoint's code."""
    import transformers  # late, so that the router can keep it from importing torch

    with tempfile.TemporaryDirectory(prefix="splitfill-tokenizer-") as folder:
        for name, path in paths.items():
            copy = Path(folder, name)
            copy.parent.mkdir(exist_ok=True)
            if path.suffix == ".model":
                shutil.copyfile(path, copy)
            else:
                copy.write_text(read_text(path), "utf-8")
        # A family's own class would replace the file's pipeline, which is the one that the model was trained with.
        loader: Any = transformers.PreTrainedTokenizerFast if _PIPELINE in paths else transformers.AutoTokenizer
        return loader.from_pretrained(folder, trust_remote_code=False)


def _add_stated_ends(tokenizer: Any, stated: dict[str, Any]) -> None:
    """transformers drops add_bos_token and add_eos_token wherever there is a tokenizer.json."""
    added = tokenizer.backend_tokenizer.encode("a").special_tokens_mask or [0]
    present = {"add_bos_token": bool(added[0]), "add_eos_token": bool(added[-1])}
    wanted = {name: value if stated.get(name) is None else stated[name] for name, value in present.items()}
    if wanted != present:
        for name, value in wanted.items():
            setattr(tokenizer, name, value)


def _check_added_tokens(pipeline: Any, stated: dict[str, Any]) -> None:
    """transformers gives a new token the next free id, whichever one is stated."""
    for key, token in stated.get("added_tokens_decoder", {}).items():
        text = token["content"]
        if pipeline.token_to_id(text) != int(key) and pipeline.id_to_token(int(key)) != text:
            raise StartupError(
                f"tokenizer_config.json gives {text!r} the id {key}, but the tokenizer's other files make it "
                f"{pipeline.token_to_id(text)}. Correct its added_tokens_decoder, or tokenizer.json."
            )
