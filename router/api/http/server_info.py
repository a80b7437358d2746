"""The routes that describe the model and the server, in OpenAI's, SGLang's and vLLM's forms. None changes anything."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response

from router.api.http.transport import json_response
from router.requests.calls import Calls
from router.updates.cluster import MOST_ADAPTERS
from splitfill.settings import Settings

# The vLLM whose replies ours follow. TRL asks for sampling masks only if /version says 0.28 or more.
_VLLM_VERSION = "0.32.0"
# A broadcast of weights reaches a cluster through one process, however many ranks it has.
_RECEIVERS = 1
# A LoRA adapter may have any rank, but TRL wants a number.
_LORA_LIMITS = {"max_loras": MOST_ADAPTERS, "max_lora_rank": 2**31 - 1}


def add_routes(app: FastAPI, calls: Calls, settings: Settings) -> None:
    model, dispatcher, started = calls.model, calls.dispatcher, int(time.time())

    def card(adapter: str) -> dict[str, object]:
        names = {"id": adapter or model.name, "parent": model.name if adapter else None}
        return names | {
            "root": None if adapter else settings.model,
            "object": "model",
            "created": started,
            "owned_by": "splitfill",
            "max_model_len": model.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(adapter) for adapter in ("", *sorted(model.adapters()))]})

    @app.get("/v1/models/{name:path}")
    async def model_card(request: Request) -> Response:
        return json_response(card(model.adapter(request.path_params["name"])))

    @app.get("/get_model_info")  # SGLang's, under its older and its present name
    @app.get("/model_info")
    async def model_info() -> Response:
        return json_response(
            {
                "model_path": settings.model,
                "served_model_name": model.name,
                "tokenizer_path": settings.model,
                "is_generation": True,
                "preferred_sampling_params": None,
                "weight_version": dispatcher.fleet.weight_version,
                "has_image_understanding": False,
                "has_audio_understanding": False,
            }
        )

    @app.get("/get_weight_version")  # SGLang's
    @app.get("/weight_info")  # vLLM's
    async def weight_version() -> Response:
        return json_response({"weight_version": dispatcher.fleet.weight_version})

    @app.get("/is_paused")  # vLLM's
    async def is_paused() -> Response:
        return json_response({"is_paused": bool(dispatcher.fleet.ledger.pause)})

    @app.get("/get_server_info")  # SGLang's older name
    @app.get("/server_info")
    async def server_info() -> Response:
        return json_response(_server_info(calls, settings))

    @app.get("/get_world_size")
    async def world_size() -> Response:
        return json_response({"world_size": _RECEIVERS})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": _VLLM_VERSION, "splitfill_version": app.version})

    @app.get("/v1/loads")
    async def loads() -> Response:
        """The prompts that this router holds, running or not. slime aborts until there are none."""
        return json_response({"loads": [{"dp_rank": 0, "num_reqs": dispatcher.open_requests}]})


def _server_info(calls: Calls, settings: Settings) -> dict[str, Any]:
    """Names each setting that it shows, since others are secret."""
    model = calls.model
    dtypes = {peer.identity.fingerprint["dtype"] for peer in calls.dispatcher.fleet.peers if peer.usable}
    dtype = dtypes.pop().removeprefix("torch.") if len(dtypes) == 1 else None
    return {
        "model_path": settings.model,
        "served_model_name": model.name,
        "context_length": model.max_model_len,
        "dtype": dtype,
        **dict.fromkeys(("tp_size", "pp_size", "dp_size", "num_gpus"), _RECEIVERS),
        "disaggregation_mode": "null",  # SGLang's word for a server that takes whole requests
        "enable_memory_saver": False,
        "enable_return_routed_experts": False,
        "vllm_config": {
            "model_config": {
                "model": settings.model,
                "served_model_name": model.name,
                "max_model_len": model.max_model_len,
                "dtype": dtype and f"torch.{dtype}",
                "logprobs_mode": model.logprobs_mode,
                "return_sampling_mask": model.return_sampling_mask,
                "enable_sleep_mode": False,
            },
            "parallel_config": {"data_parallel_size": _RECEIVERS, "world_size": _RECEIVERS},
            "lora_config": _LORA_LIMITS if settings.allow_updates else None,
            "weight_transfer_config": None,  # vLLM's own NCCL transfer
        },
    }
