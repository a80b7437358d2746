"""Copies a folder's tensors into a bundle, so that the trainer may overwrite or delete the folder at once."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from common.checkpoint.config import read_config, without_incidentals
from common.checkpoint.files import Files, stamps
from common.net.bundles import Bundle, BundleWriter, Item
from splitfill._tensors import SAFETENSORS_TYPES
from splitfill.errors import InvalidRequestError, NotFoundError, SplitfillError, StartupError

# What trainers change in a config, and scores do not depend on. A head that is not tied shows in the tensors.
_FOR_TRAINING = re.compile(r"_token_id$|drop|^output_|_loss|^(initializer_range|architectures|auto_map|tie_word.*)$")


def read_weights(path: str, served_config: Any) -> Bundle:
    """The folder needs no config.json, but one that it has must describe the model that is served."""
    files = _folder(path)
    try:
        if saved := files.json("config.json"):
            _check_config(path, read_config(path, saved)[1], served_config)
        if not any(map(files.find, ("model.safetensors", "model.safetensors.index.json"))):
            other = " It is an adapter: load it as one." if files.find("adapter_config.json") else ""
            raise InvalidRequestError(
                f"{path} has neither model.safetensors nor an index of its shards. Pickles are never read.{other}"
            )
        return _bundle(files.weights)
    except StartupError as error:
        raise InvalidRequestError(str(error)) from None


def read_adapter(path: str) -> Bundle:
    files = _folder(path, NotFoundError)  # prime-rl then tries again, as a network disk may need
    try:
        config, weights = files.json("adapter_config.json"), files.find("adapter_model.safetensors")
    except StartupError as error:
        raise InvalidRequestError(str(error)) from None
    if config is None or not weights:
        raise InvalidRequestError(
            f"{path} lacks {'adapter_config.json' if config is None else 'adapter_model.safetensors'}. "
            "Give a folder that PEFT's save_pretrained wrote, in the safetensors format."
        )
    return _bundle([weights], config)


def _folder(path: str, absent: type[SplitfillError] = InvalidRequestError) -> Files:
    try:
        found = bool(path) and Path(path).expanduser().is_dir()
    except (OSError, ValueError, RuntimeError):
        found = False
    if not found:
        raise absent(f"{path[:300]!r} is not a folder on the router's machine.")
    return Files(path, None)


def _check_config(path: str, config: Any, served: Any) -> None:
    theirs, ours = (without_incidentals(json.loads(each.to_json_string(use_diff=False))) for each in (config, served))
    for key in sorted(theirs.keys() & ours.keys(), key=lambda key: (key != "model_type", key)):
        if theirs[key] != ours[key] and not _FOR_TRAINING.search(key):
            raise InvalidRequestError(
                f"The config.json in {path} has {key} {theirs[key]!r:.100}, but the served model has "
                f"{ours[key]!r:.100}. An update changes weights alone: start a server on that folder."
            )


def _bundle(paths: list[Path], config: dict[str, Any] | None = None) -> Bundle:
    writer, path = BundleWriter(), paths[0]
    try:
        before = stamps(paths)
        for path in paths:
            with path.open("rb") as file, safe_open(path, framework="numpy"):  # the package checks the header
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for name, entry in sorted(header.items()):
                    dtype, (start, stop) = SAFETENSORS_TYPES.get(entry["dtype"], "int64"), entry["data_offsets"]
                    writer.copy(Item(name, dtype, entry["shape"], file.tell() + start, stop - start), file.fileno())
        if stamps(paths) != before:
            raise InvalidRequestError(f"{path.parent} changed while it was read. Finish writing it, and try again.")
    except OSError as error:  # safetensors makes files that only their owner can read
        raise InvalidRequestError(f"The router cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError) as error:
        if isinstance(error, InvalidRequestError):
            raise
        raise InvalidRequestError(f"{path} is not a whole safetensors file ({error}). Save it again.") from None
    return writer.finish(config)
