"""A cluster's settings, declared once: the command line's flags are derived from them."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

from splitfill.errors import StartupError


def _flag(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"help": help, **limits})


def _secret(help: str, variable: str) -> Any:
    """It reaches a child process in this environment variable, since anyone can read a command line."""
    return field(default=None, repr=False, metadata={"help": help, "variable": variable})


def check_key(flag: str, key: str | None, error: type[Exception]) -> None:
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise error(f"{flag} must be printable ASCII without spaces, and not empty: it travels in a header.")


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
    indexer_dtype: Literal["auto", "fp8"] = _flag(
        "auto", "Type of the cached keys by which DeepSeek V3.2 selects tokens. auto is --dtype."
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
    log_requests: bool = _flag(False, "Log the id, outcome and size of every request, not only of failed ones.")
    api_key: str | None = _secret("Key that HTTP and gRPC clients must present.", "SPLITFILL_API_KEY")
    tls_cert: str | None = _flag(None, "PEM certificate chain: serves HTTP and gRPC over TLS.")
    tls_key: str | None = _flag(None, "PEM private key of --tls-cert.")
    cluster_secret: str | None = _secret(
        "Secret that services present to each other. Default: a random one.", "SPLITFILL_CLUSTER_SECRET"
    )
    cluster_tls_cert: str | None = _flag(None, "PEM certificate for the name 'splitfill': mutual TLS between services.")
    cluster_tls_key: str | None = _flag(None, "PEM private key of --cluster-tls-cert.")
    cluster_tls_ca: str | None = _flag(None, "PEM certificate of the authority that signed --cluster-tls-cert.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, flag = getattr(self, setting.name), "--" + setting.name.replace("_", "-")
            low, high = setting.metadata.get("min"), setting.metadata.get("max")
            if value is not None and low is not None and value < low:
                raise StartupError(f"{flag} is {value}; it must be at least {low}.")
            if value is not None and high is not None and value > high:
                raise StartupError(f"{flag} is {value}; it must be at most {high}.")
            if "variable" in setting.metadata:
                check_key(flag, value, StartupError)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key go together. Give both.")
        if len({bool(self.cluster_tls_cert), bool(self.cluster_tls_key), bool(self.cluster_tls_ca)}) > 1:
            raise StartupError("--cluster-tls-cert, --cluster-tls-key and --cluster-tls-ca go together. Give all.")
        if self.kv_tokens and self.max_model_len and self.kv_tokens < self.max_model_len:
            raise StartupError(
                f"A pool of {self.kv_tokens} tokens cannot hold a sequence of {self.max_model_len}. "
                "Raise --kv-tokens or lower --max-model-len."
            )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model


_SECRETS = {each.name: each.metadata["variable"] for each in fields(Settings) if "variable" in each.metadata}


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
        """Without the secrets, which `from_json` takes from the environment."""
        values = asdict(self)
        values["settings"] = {name: value for name, value in values["settings"].items() if name not in _SECRETS}
        return json.dumps(values)

    def secret_environment(self) -> dict[str, str]:
        return {variable: getattr(self.settings, name) or "" for name, variable in _SECRETS.items()}

    @classmethod
    def from_json(cls, text: str) -> Self:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()}
        secrets = {name: os.environ.get(variable) or None for name, variable in _SECRETS.items()}
        return cls(**{**values, "settings": Settings(**secrets | values["settings"])})
