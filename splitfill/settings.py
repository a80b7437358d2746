"""A cluster's settings, declared once: the command line's flags are derived from them."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

from splitfill.errors import StartupError


def _flag(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True)
class Settings:
    model: str
    host: str = _flag("127.0.0.1", "Address of the HTTP and gRPC APIs.")
    port: int = _flag(8000, "HTTP port; 0 picks a free one.", min=0, max=65535)
    grpc_port: int = _flag(8001, "gRPC port; 0 picks a free one.", min=0, max=65535)
    http: bool = _flag(True, "Serve HTTP as well as gRPC.")
    prefill: int = _flag(1, "Prefill groups.", min=1)
    decode: int = _flag(1, "Decode workers; with 0, max_tokens is at most 1.", min=0)
    cp: int = _flag(1, "Context-parallel ranks in each prefill group.", min=1, max=8)
    chunk_tokens: int | None = _flag(None, "Tokens in a prefill step; 0 turns chunking off. Default: by device.", min=0)
    kv_tokens: int | None = _flag(
        None, "KV pool size of each decode worker or prefill group. Default: from free memory.", min=1
    )
    max_model_len: int | None = _flag(None, "Longest prompt plus output. Default: the model's.", min=2)
    device: Literal["auto", "cpu", "cuda"] = _flag("auto", "auto is cuda when there is a card.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _flag(
        "auto", "Arithmetic and KV type. The CPU takes float32 only; a GPU defaults to bfloat16."
    )
    revision: str | None = _flag(None, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = _flag(None, "The model's name in the APIs. Default: MODEL.")
    random_weights: bool = _flag(False, "Draw seeded random weights; only config.json is needed.")
    overlap: bool | None = _flag(None, "Launch a step before the last is read. Default: on a GPU.")
    kv_transport: Literal["auto", "grpc"] = _flag("auto", "auto moves KV by CUDA IPC where it can, else by gRPC.")
    prefix_cache: bool = _flag(True, "Keep the KV and scores of prompts, for prompts that begin alike.")
    max_requests: int = _flag(50_000, "Prompts that a router holds before it refuses more.", min=1)
    max_worker_losses: int = _flag(3, "Lost workers that a request survives; 0 turns failover off.", min=0)
    request_timeout: float = _flag(0.0, "Seconds until a request is ended; 0 is never.", min=0)
    drain_timeout: float = _flag(30.0, "Seconds that open requests get after SIGTERM.", min=0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, flag = getattr(self, setting.name), "--" + setting.name.replace("_", "-")
            low, high = setting.metadata.get("min"), setting.metadata.get("max")
            if value is not None and low is not None and value < low:
                raise StartupError(f"{flag} is {value}; it must be at least {low}.")
            if value is not None and high is not None and value > high:
                raise StartupError(f"{flag} is {value}; it must be at most {high}.")
        if self.kv_tokens and self.max_model_len and self.kv_tokens < self.max_model_len:
            raise StartupError(
                f"A pool of {self.kv_tokens} tokens cannot hold a sequence of {self.max_model_len}. "
                "Raise --kv-tokens or lower --max-model-len."
            )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


@dataclass(frozen=True)
class Assignment:
    """What one process is told by whatever starts it. Not public."""

    settings: Settings
    # Where this process serves other services; for a rank above 0, where its leader does.
    address: str
    rank: int = 0
    # The workers that a router uses.
    prefill_addresses: tuple[str, ...] = ()
    decode_addresses: tuple[str, ...] = ()
    # This worker's place among those of its machine, which share its memory and cards.
    local_index: int = 0
    local_count: int = 1
    # The pipe that a launcher listens on.
    status_fd: int | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()}
        return cls(**{**values, "settings": Settings(**values["settings"])})  # type: ignore[arg-type]
