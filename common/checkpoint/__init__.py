"""A model's files, what they say, and the fingerprint of that."""

import copy
import hashlib
import json
from functools import cached_property
from typing import Any

from common.checkpoint.config import max_model_len, positive, read_config, without_incidentals
from common.checkpoint.denoising import Schedule
from common.checkpoint.files import Files
from common.checkpoint.tokenizer import tokenizer_digest
from common.protocol.wire import PROTOCOL_VERSION
from splitfill.errors import StartupError
from splitfill.settings import Settings


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self.name, self.files = settings.model, Files(settings.model, settings.revision)
        saved = self.files.json("config.json")
        if saved is None:
            raise StartupError(
                f"Found no config.json for {self.name!r}. Give a folder or a model on the Hugging Face hub that "
                "has one. GGUF files are not read."
            )
        whole, self.config = read_config(self.name, saved)
        # As in the file, so that the fingerprint does not depend on the version of transformers.
        self._saved: dict[str, Any] = (saved.pop("text_config", None) or {}) | saved
        self.model_type: str = whole.model_type
        self.architectures: list[str] | None = whole.architectures
        self.quantization = self._saved.get("quantization_config")
        # Of the weights that are not quantised, as far as config.json says.
        self.dtype = str(self._saved.get("dtype") or self._saved.get("torch_dtype"))
        # None unless the model makes its tokens by denoising.
        self.denoising: Schedule | None = None
        if self.model_type == "diffusion_gemma":
            self.denoising = Schedule.read(positive(self.name, whole, "canvas_length"), self._generation_file)
        self.block_tokens = self.denoising.canvas_length if self.denoising else 0
        self.vocab_size = positive(self.name, self.config, "vocab_size")
        self.max_model_len = max_model_len(self.config, settings)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """What is set, as transformers reads it.

        config.json gives only the end-of-sequence ids. Its sampling keys are defaults that transformers 4 wrote out.
        """
        from transformers import GenerationConfig

        try:
            config = GenerationConfig.from_dict(copy.deepcopy(self._generation_file))
        except Exception as error:  # its checks raise errors of many kinds
            cause = " ".join(str(error).split())
            raise StartupError(f"transformers refuses the generation config of {self.name}: {cause}") from None
        if config.eos_token_id is None:
            config.eos_token_id = self._saved.get("eos_token_id")
        return {name: value for name, value in config.to_dict().items() if value is not None}

    @cached_property
    def _generation_file(self) -> dict[str, Any]:
        return self.files.json("generation_config.json") or {}

    def fingerprint(self) -> dict[str, str]:
        """What a router and its workers must agree on. Workers add their weights and KV layout."""
        config = {
            f"config.{key}": json.dumps(value, sort_keys=True)
            for key, value in without_incidentals(self._saved).items()
            if key != "vision_config"
        }
        if self.denoising:
            config |= {f"denoising.{name}": str(value) for name, value in self.denoising._asdict().items()}
        generation = json.dumps(without_incidentals(self._generation_file), sort_keys=True)
        return config | {
            "protocol": str(PROTOCOL_VERSION),
            "max_model_len": str(self.max_model_len),
            "generation_config": hashlib.sha256(generation.encode()).hexdigest()[:16],
            "tokenizer": tokenizer_digest(self.files),
        }
