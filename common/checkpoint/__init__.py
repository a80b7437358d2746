"""A model's files, what they say, and the fingerprint of that."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from common.checkpoint.config import max_model_len, positive, read_config, without_incidentals
from common.checkpoint.denoising import Schedule
from common.checkpoint.files import Files
from common.protocol.wire import PROTOCOL_VERSION
from splitfill.errors import StartupError
from splitfill.settings import Settings


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self.name, self.files = settings.model, Files(settings.model, settings.revision)
        saved = self.files.json("config.json")
        if saved is None:
            raise StartupError(
                f"Found no config.json for {self.name!r}. Give a folder that has one, or a model's name on the "
                "Hugging Face hub (check the spelling, --revision and the network; a gated model needs HF_TOKEN)."
            )
        whole, self.config = read_config(self.name, saved)
        # As in the file, so that the fingerprint does not depend on the version of transformers.
        self._saved: dict[str, Any] = (saved.pop("text_config", None) or {}) | saved
        self.model_type: str = whole.model_type
        self.architectures: list[str] | None = whole.architectures
        self.quantization = self._saved.get("quantization_config")
        # None unless the model makes its tokens by denoising.
        self.denoising: Schedule | None = None
        if self.model_type == "diffusion_gemma":
            self.denoising = Schedule.read(positive(self.name, whole, "canvas_length"), self.generation_config)
        self.block_tokens = self.denoising.canvas_length if self.denoising else 0
        self.vocab_size = positive(self.name, self.config, "vocab_size")
        self.max_model_len = max_model_len(self.config, settings)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return {"eos_token_id": self._saved.get("eos_token_id")} | (self.files.json("generation_config.json") or {})

    @cached_property
    def tokenizer_file(self) -> Path | None:
        return self.files.find("tokenizer.json")

    def chat_templates(self) -> dict[str, str]:
        """Jinja sources by name. Most models have one, "default"."""
        if path := self.files.find("chat_template.jinja"):
            return {"default": path.read_text("utf-8-sig", "replace")}
        found = self._tokenizer_config.get("chat_template") or []
        return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}

    def special_tokens(self) -> dict[str, str]:
        """bos_token and the like, which chat templates refer to."""
        named = (self.files.json("special_tokens_map.json") or {}) | self._tokenizer_config
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self.files.json("tokenizer_config.json") or {}

    def fingerprint(self) -> dict[str, str]:
        """What a router and its workers must agree on. Workers add their weights and KV layout."""
        config = {
            f"config.{key}": json.dumps(value, sort_keys=True)
            for key, value in without_incidentals(self._saved).items()
            if key != "vision_config"
        }
        if self.denoising:
            config |= {f"denoising.{name}": str(value) for name, value in self.denoising._asdict().items()}
        tokenizer = self.tokenizer_file
        return config | {
            "protocol": str(PROTOCOL_VERSION),
            "max_model_len": str(self.max_model_len),
            "tokenizer": hashlib.sha256(tokenizer.read_bytes()).hexdigest()[:16] if tokenizer else "none",
        }
