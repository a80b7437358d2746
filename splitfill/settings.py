"""A cluster's settings, declared once: the flags and the SPLITFILL_* variables are derived from them."""

import json
import os
import re
from dataclasses import Field, asdict, dataclass, field, fields
from typing import Any, Literal, Self, get_args

from splitfill._addresses import is_loopback
from splitfill.errors import StartupError

MOST_RANKS = 128
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


def _flag(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"help": help, **limits})


def _secret(help: str) -> Any:
    """It reaches a child process in its environment variable, since anyone can read a command line."""
    return field(default=None, repr=False, metadata={"help": help, "secret": True})


def variable_of(name: str) -> str:
    return f"SPLITFILL_{name.upper()}"


def check_key(flag: str, key: str | None, error: type[Exception]) -> None:
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise error(f"{flag} must be printable ASCII without spaces, and not empty: it travels in a header.")


def _check_each(settings: Any) -> None:
    for setting in fields(settings):
        value, flag = getattr(settings, setting.name), "--" + setting.name.replace("_", "-")
        low, high = setting.metadata.get("min"), setting.metadata.get("max")
        if value is not None and low is not None and value < low:
            raise StartupError(f"{flag} is {value}; it must be at least {low}.")
        if value is not None and high is not None and value > high:
            raise StartupError(f"{flag} is {value}; it must be at most {high}.")
        if "secret" in setting.metadata:
            check_key(flag, value, StartupError)


@dataclass(frozen=True)
class Settings:
    model: str
    host: str = _flag("127.0.0.1", "Address of the HTTP and gRPC APIs.")
    port: int = _flag(8000, "HTTP port; 0 picks a free one.", min=0, max=65535)
    grpc_port: int = _flag(8001, "gRPC port; 0 picks a free one.", min=0, max=65535)
    http: bool = _flag(True, "Serve HTTP as well as gRPC.")
    prefill: int = _flag(1, "Prefill groups.", min=1)
    decode: int = _flag(1, "Decode workers; with 0, max_tokens is at most 1.", min=0)
    cp: int = _flag(1, "Context-parallel ranks in each prefill group.", min=1, max=MOST_RANKS)
    chunk_tokens: int | None = _flag(None, "Tokens in a prefill step; 0 turns chunking off. Default: by device.", min=0)
    kv_tokens: int | None = _flag(
        None, "KV pool size of each decode rank or prefill group. Default: from free memory.", min=1
    )
    max_model_len: int | None = _flag(None, "Longest prompt plus output. Default: the model's.", min=2)
    device: Literal["auto", "cpu", "cuda"] = _flag("auto", "auto is cuda when there is a card.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _flag(
        "auto", "Arithmetic type. auto is bfloat16 on a GPU and float32 on a CPU, where some take bfloat16 too."
    )
    indexer_dtype: Literal["auto", "fp8"] = _flag(
        "auto", "Type of the cached keys by which DeepSeek V3.2 selects tokens. auto is --dtype."
    )
    revision: str | None = _flag(None, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = _flag(None, "The model's name in the APIs. Default: MODEL.")
    random_weights: bool = _flag(False, "Draw seeded random weights; only config.json is needed.")
    overlap: bool | None = _flag(None, "Launch a step before the last is read. Default: on a GPU.")
    kv_transport: Literal["auto", "grpc"] = _flag("auto", "auto moves KV by CUDA IPC where it can, else by gRPC.")
    prefix_cache: bool = _flag(True, "Keep KV and scores, in prefill and decode, for prompts that begin alike.")
    max_requests: int = _flag(50_000, "Prompts that a router holds before it refuses more.", min=1)
    max_worker_losses: int = _flag(3, "Lost workers that a request survives; 0 turns failover off.", min=0)
    request_timeout: float = _flag(0.0, "Seconds until a request is ended; 0 is never.", min=0)
    drain_timeout: float = _flag(30.0, "Seconds that open requests get after SIGTERM.", min=0)
    log_requests: bool = _flag(False, "Log the id, outcome and size of every request, not only of failed ones.")
    api_key: str | None = _secret("Key that HTTP and gRPC clients must present.")
    tls_cert: str | None = _flag(None, "PEM certificate chain: serves HTTP and gRPC over TLS.")
    tls_key: str | None = _flag(None, "PEM private key of --tls-cert.")
    cluster_secret: str | None = _secret("Secret that services present to each other. `serve` draws its own.")
    cluster_tls_cert: str | None = _flag(None, "PEM certificate for the name 'splitfill': mutual TLS between services.")
    cluster_tls_key: str | None = _flag(None, "PEM private key of --cluster-tls-cert.")
    cluster_tls_ca: str | None = _flag(None, "PEM certificate of the authority that signed --cluster-tls-cert.")
    same_bits: bool = _flag(False, "On a GPU, give decode the bits of prefill, at a cost. The CPU does in float32.")
    memory_budget_mib: int | None = _flag(
        None, "Memory that a router spends on requests. Default: a quarter of the machine's or container's.", min=16
    )
    stall_timeout: float = _flag(60.0, "Seconds that a client may stall in sending or reading.", min=0.01, max=86400)
    idle_timeout: float = _flag(75.0, "Seconds until a connection without a request is closed.", min=0.01, max=86400)
    allowed_origins: str = _flag("", "Web pages that may call the HTTP API: SCHEME://HOST[:PORT], with commas, or *.")
    chat_template: str | None = _flag(None, "File with a Jinja chat template, in place of the model's.")
    model_impl: Literal["auto", "transformers"] = _flag(
        "auto", "Whose layers run the model. auto is Splitfill's own where it has the family, else transformers'."
    )
    decode_ranks: int = _flag(
        1, "Ranks in each decode worker. A request belongs to one of them.", min=1, max=MOST_RANKS
    )
    shard_weights: bool = _flag(False, "Divide the experts, or else the dense MLPs, among the ranks of each worker.")
    allow_updates: bool = _flag(False, "Let clients change the weights and adapters, pause, and abort requests.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _flag(
        "raw_logprobs", "The default for output scores on OpenAI's and vLLM's routes. processed_logprobs is as sampled."
    )
    temper_prompt_logprobs: bool = _flag(False, "By default, those routes apply temperature to prompt scores.")
    return_sampling_mask: bool = _flag(False, "/inference/v1/generate gives the ids that each token was drawn from.")
    speculate: Literal["auto", "off", "ngram", "mtp"] = _flag(
        "auto", "Where decode gets drafts: a request's own context, or the model's MTP layer. No result changes."
    )
    rerank_template: str | None = _flag(None, "TOML file with the prompt for reranking, or qwen3-reranker.")
    response_template: str | None = _flag(None, "How chat finds reasoning and calls: a format's name, a file, or none.")

    def __post_init__(self) -> None:
        _check_each(self)
        if self.logprobs_mode not in get_args(LogprobsMode):
            raise StartupError(f"--logprobs-mode is {self.logprobs_mode!r}. Give raw_logprobs or processed_logprobs.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*\s]+", origin):
                raise StartupError(f"--allowed-origins has {origin!r}. Give SCHEME://HOST[:PORT] without a path, or *.")
        if self.allow_updates and not self.api_key and not is_loopback(self.host, listening=True):
            raise StartupError(f"--allow-updates on {self.host} would let anyone replace the model. Add --api-key.")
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

    def ranks_of(self, role: str) -> int:
        """The size of a prefill group or of a decode worker."""
        return self.cp if role == "prefill" else self.decode_ranks

    @property
    def worker_processes(self) -> int:
        return self.prefill * self.cp + self.decode * self.decode_ranks

    @property
    def origins(self) -> list[str]:
        """As browsers write them: in lower case, and without the scheme's own port."""
        given = [origin.strip().lower() for origin in self.allowed_origins.split(",") if origin.strip()]
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in given]


_SECRETS = {each.name: variable_of(each.name) for each in fields(Settings) if "secret" in each.metadata}
# Beside the layout, these change what fits on a card.
SIZING_SETTINGS = ("max_model_len", "dtype", "indexer_dtype", "chunk_tokens", "prefix_cache", "revision", "speculate")
CLUSTER_PORTS = {"router": 8002, "prefill": 8003, "decode": 8004}


@dataclass(frozen=True)
class RoleSettings:
    """Where a service that is started on its own listens, and how it finds the others. Not public."""

    cluster_host: str = _flag("127.0.0.1", "The address or name at which the other services reach this host.")
    cluster_port: int | None = _flag(
        None,
        "Port for the other services. Default: router 8002, prefill 8003, decode 8004. A decode rank adds its number.",
        min=1,
        max=65535,
    )
    prefill_workers: str = _flag(
        "127.0.0.1", "Each group's rank 0, separated by commas: HOST[:PORT], or the absolute path of a list."
    )
    decode_workers: str = _flag("127.0.0.1", "The decode workers, likewise. 'none' serves scoring only.")
    rank: int = _flag(0, "This process's rank in its group.", min=0)
    local_ranks: int = _flag(1, "Ranks to run on this host, from --rank on. They take its cards in turn.", min=1)
    leader: str = _flag("127.0.0.1", "HOST[:PORT] of the group's rank 0, which itself ignores this.")
    health_port: int | None = _flag(None, "Port for gRPC health checks, without TLS or secret.", min=1, max=65535)

    def __post_init__(self) -> None:
        _check_each(self)


@dataclass(frozen=True)
class RaySettings:
    """Not public."""

    ray: str | None = _flag(
        None, "Run the workers on the Ray cluster at HOST:PORT or 'auto'. Without a value, start Ray on this machine."
    )
    ray_cpus: float = _flag(1.0, "Cores that Ray reserves for each rank.", min=0.01)

    def __post_init__(self) -> None:
        _check_each(self)


# The commands that take a flag. `serve` takes all but RoleSettings', and any other flag goes to every role.
_TAKEN_ONLY_BY = {
    (): "prefill decode",
    ("router",): "host port grpc_port http served_model_name max_requests max_worker_losses request_timeout "
    "log_requests api_key tls_cert tls_key prefill_workers decode_workers memory_budget_mib stall_timeout "
    "idle_timeout allowed_origins chat_template rerank_template response_template allow_updates logprobs_mode "
    "temper_prompt_logprobs return_sampling_mask",
    ("prefill",): "cp chunk_tokens",
    ("decode",): "decode_ranks",
    ("prefill", "decode"): "kv_tokens device dtype indexer_dtype random_weights overlap kv_transport health_port "
    "speculate same_bits model_impl shard_weights rank local_ranks leader",
}


def flags_of(command: str) -> list[Field[Any]]:
    if command == "serve":
        return [*fields(Settings)[1:], *fields(RaySettings)]
    others = {name for roles, names in _TAKEN_ONLY_BY.items() if command not in roles for name in names.split()}
    return [flag for flag in (*fields(RoleSettings), *fields(Settings)[1:]) if flag.name not in others]


@dataclass(frozen=True)
class Assignment:
    """What one process is told by whatever starts it. Not public."""

    settings: Settings
    # Where this process serves other services; for a rank above 0, where its leader does.
    address: str
    rank: int = 0
    # Where a router finds its workers: addresses, DNS names with ports, and files that list either.
    prefill_addresses: tuple[str, ...] = ()
    decode_addresses: tuple[str, ...] = ()
    # This worker's place among those of its machine, which share its memory and cards.
    local_index: int = 0
    local_count: int = 1
    # The pipe that a launcher listens on.
    status_fd: int | None = None
    # Where a worker answers probes.
    health_address: str | None = None
    # Where a decode rank above 0 takes KV from prefill. Port 0 picks a free one.
    intake_address: str = "127.0.0.1:0"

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
