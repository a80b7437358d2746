"""A model's files, from a folder or the Hugging Face hub, and the fingerprint of what they say."""

import hashlib
import json
import mmap
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from common.checkpoint.denoising import Schedule
from common.protocol.wire import PROTOCOL_VERSION
from splitfill.errors import StartupError
from splitfill.settings import Settings

# Keys of config.json that say nothing about the model's arithmetic.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "torch_dtype", "dtype"}
# Families that keep their language model's settings in `text_config`, with what published configs leave out.
_WRAPPED = {
    "gemma3": {"vocab_size": 262_208, "max_position_embeddings": 131_072},
    "diffusion_gemma": {"vocab_size": 262_144, "max_position_embeddings": 131_072, "canvas_length": 256},
}


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.name = settings.model
        config = self._json("config.json")
        if config is None:
            raise StartupError(
                f"Found no config.json for {self.name!r}. Give a folder that has one, or a model's name on the "
                "Hugging Face hub (check the spelling, --revision and the network; a gated model needs HF_TOKEN)."
            )
        if defaults := _WRAPPED.get(config.get("model_type", "")):
            outer = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
            config = defaults | (config.get("text_config") or {}) | outer
        self.config: dict[str, Any] = config
        # None unless the model makes its tokens by denoising.
        self.denoising: Schedule | None = None
        if config.get("model_type") == "diffusion_gemma":
            self.denoising = Schedule.read(self._positive("canvas_length"), self.generation_config)
        self.vocab_size = self._positive("vocab_size")
        self.max_model_len = self._positive("max_position_embeddings", "n_positions")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope = rope.get("full_attention") or rope
        trained_len = rope.get("original_max_position_embeddings", self.max_model_len)
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "yarn" and "original_max_position_embeddings" in rope:
            self.max_model_len = max(self.max_model_len, int(trained_len * (rope.get("factor") or 1)))
        elif kind == "longrope":  # past this length it changes the angles of positions already computed
            self.max_model_len = trained_len
        limit = self.max_model_len
        if (asked := settings.max_model_len) and asked > limit:
            raise StartupError(f"--max-model-len is {asked}, but {self.name} takes at most {limit}. Lower it.")
        self.max_model_len = asked or limit

    def file(self, name: str) -> Path | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download  # slow to import, and a folder does without

        try:
            return Path(hf_hub_download(self.name, name, revision=self._settings.revision))
        except (errors.EntryNotFoundError, errors.HFValidationError):
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            return None
        except OSError as error:
            raise StartupError(f"Cannot download {name} of {self.name}: {error}") from None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return {"eos_token_id": self.config.get("eos_token_id")} | (self._json("generation_config.json") or {})

    @cached_property
    def tokenizer_file(self) -> Path | None:
        return self.file("tokenizer.json")

    def chat_templates(self) -> dict[str, str]:
        """Jinja sources by name. Most models have one, "default"."""
        if path := self.file("chat_template.jinja"):
            return {"default": path.read_text("utf-8-sig", "replace")}
        found = self._tokenizer_config.get("chat_template") or []
        return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}

    def special_tokens(self) -> dict[str, str]:
        """bos_token and the like, which chat templates refer to."""
        named = (self._json("special_tokens_map.json") or {}) | self._tokenizer_config
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self._json("tokenizer_config.json") or {}

    @cached_property
    def weight_files(self) -> list[Path]:
        if whole := self.file("model.safetensors"):
            return [whole]
        index = self._json("model.safetensors.index.json")
        if not index or not index.get("weight_map"):
            raise StartupError(
                f"{self.name} has neither model.safetensors nor model.safetensors.index.json. "
                "Save it in the safetensors format, or pass --random-weights."
            )
        files = []
        for name in sorted(set(index["weight_map"].values())):
            if not (shard := self.file(name)):
                raise StartupError(f"{self.name} lacks {name}, which its index names. Copy or download it again.")
            files.append(shard)
        return files

    def fingerprint(self) -> dict[str, str]:
        """What a router and its workers must agree on. Workers add their weights and KV layout."""
        config = {
            f"config.{key}": json.dumps(value, sort_keys=True)
            for key, value in self.config.items()
            if key not in _INCIDENTAL
        }
        if self.denoising:
            config |= {f"denoising.{name}": str(value) for name, value in self.denoising._asdict().items()}
        tokenizer = self.tokenizer_file
        return config | {
            "protocol": str(PROTOCOL_VERSION),
            "max_model_len": str(self.max_model_len),
            "tokenizer": hashlib.sha256(tokenizer.read_bytes()).hexdigest()[:16] if tokenizer else "none",
        }

    def weight_version(self) -> str:
        """Covers every byte: a fine-tune may change a few rows of one matrix."""
        if self._settings.random_weights:
            return "random"
        with ThreadPoolExecutor(8) as threads:
            checksums = list(threads.map(_checksum, self.weight_files))
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    def _json(self, name: str) -> dict[str, Any] | None:
        if not (path := self.file(name)):
            return None
        try:
            content = json.loads(path.read_bytes())  # bytes: json sees through byte-order marks and UTF-16
        except (OSError, ValueError) as error:
            raise StartupError(f"{path} cannot be read as JSON: {error}. Fix it, or download it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    def _positive(self, *keys: str) -> int:
        value = next((self.config[key] for key in keys if key in self.config), None)
        if not isinstance(value, int) or value < 1:
            raise StartupError(
                f"The config.json of {self.name} (model_type {self.config.get('model_type')!r}) has no usable "
                f"{keys[0]}. Splitfill serves decoder-only language models; docs/models.md lists them."
            )
        return value


def _checksum(path: Path) -> list[int]:
    """A CRC for every 64 MiB. CRCs catch accidents, which is the job here, at memory speed."""
    block = 64 << 20
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        memoryview(data) as view,
    ):
        return [zlib.crc32(view[start : start + block]) for start in range(0, len(view), block)]
