"""The routes that change the server, in SGLang's, vLLM's and prime-rl's words.

They are outside the budget, which a pause may have filled.
"""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from router.api.http.bodies import Body, Int64, Many, parse
from router.api.http.transport import error_response, json_response
from router.updates import uploads
from router.updates.cluster import Updates, check_name
from splitfill._internal.cluster_pb2 import TrainerGroup
from splitfill.errors import InvalidRequestError, SplitfillError, StalledError, TooLargeError

_MOST_BODY_BYTES = 16 << 20
_SGLANG_MODES = {"abort": "abort", "retract": "recompute", "in_place": "keep"}
# Trainers may send their step, as a number.
Version = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Change(Body):
    async def make(self, updates: Updates) -> str | None:
        """Returns the reply's message, if it has one of its own."""
        raise NotImplementedError


class _Update(Change):
    weight_version: Version = ""
    abort_all_requests: bool = False
    # Whatever these say, new weights flush the cache, keep their graphs, and leave a pause as it is.
    flush_cache: bool = True
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False
    keep_pause: bool = False

    async def prepare(self, updates: Updates) -> None:
        check_name("weight_version", self.weight_version)
        if self.abort_all_requests:
            await updates.abort(())


class UpdateFromDisk(_Update):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"
    is_async: Literal[False] = False

    async def make(self, updates: Updates) -> str:
        await self.prepare(updates)
        return f"Serving version {await updates.load_weights(self.model_path, self.weight_version)}."


class UpdateFromFolder(Change):
    weight_dir: str = Field(description="a folder; vLLM's transfer by NCCL is not supported")
    weight_version: Version = ""

    async def make(self, updates: Updates) -> str:
        return f"Serving version {await updates.load_weights(self.weight_dir, self.weight_version)}."


class LeaveGroup(Change):
    group_name: str = "weight_update_group"

    async def make(self, updates: Updates) -> None:
        await updates.broadcasts.leave(self.group_name)


class JoinGroup(LeaveGroup):
    master_address: str
    master_port: int = Field(gt=0, lt=65536)
    rank_offset: int = Field(gt=0)
    world_size: int = Field(lt=1 << 20)
    backend: Literal["nccl", "gloo"] = "nccl"

    async def make(self, updates: Updates) -> None:
        if self.rank_offset >= self.world_size:
            raise InvalidRequestError("rank_offset must be below world_size. The whole cluster is one rank.")
        group = TrainerGroup(name=self.group_name, host=self.master_address, port=self.master_port)
        group.rank, group.world_size, group.backend = self.rank_offset, self.world_size, self.backend
        await updates.broadcasts.join(group)


class UpdateFromGroup(_Update):
    names: Many[str]
    dtypes: Many[str]
    shapes: Many[Many[Int64]]
    group_name: str = "weight_update_group"

    async def make(self, updates: Updates) -> str:
        if not 0 < len(self.names) == len(self.dtypes) == len(self.shapes):
            raise InvalidRequestError("names, dtypes and shapes must have an entry for each tensor, and at least one.")
        bucket = list(map(uploads.described, self.names, self.dtypes, self.shapes))
        await self.prepare(updates)
        return await updates.broadcasts.receive(self.group_name, bucket, self.weight_version)


class BeginUpdate(Change):
    async def make(self, updates: Updates) -> None:
        await updates.broadcasts.abandon()


class EndUpdate(Change):
    async def make(self, updates: Updates) -> None:
        await updates.broadcasts.finish()


class RenameWeights(Change):
    new_version: Version
    abort_all_requests: bool = False

    async def make(self, updates: Updates) -> None:
        await updates.rename(self.new_version)
        if self.abort_all_requests:
            await updates.abort(())


class Pause(Change):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False

    async def make(self, updates: Updates) -> None:
        mode = "wait" if self.wait_for_inflight_requests else self.mode
        await updates.pause("recompute" if mode == "keep" and self.clear_cache else mode, self.clear_cache)


class PauseGeneration(Change):
    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def make(self, updates: Updates) -> None:
        await updates.pause(_SGLANG_MODES[self.mode])


class Resume(Change):
    torch_empty_cache: bool = False

    async def make(self, updates: Updates) -> None:
        await updates.resume()


class AbortRequest(Change):
    rid: str = ""
    abort_all: bool = False

    async def make(self, updates: Updates) -> None:
        if not (self.rid or self.abort_all):
            raise InvalidRequestError("Give rid, or set abort_all.")
        await updates.abort(() if self.abort_all else [self.rid])


class AbortRequests(Change):
    request_ids: Many[str] = Field(default=[])

    async def make(self, updates: Updates) -> None:
        await updates.abort(self.request_ids)


class UnloadAdapter(Change):
    lora_name: str

    async def make(self, updates: Updates) -> None:
        await updates.unload_adapter(self.lora_name)


class LoadAdapter(Change):
    lora_name: str
    lora_path: str
    load_inplace: bool = False

    async def make(self, updates: Updates) -> None:
        await updates.load_adapter(self.lora_name, self.lora_path, self.load_inplace)


class ReplaceAdapter(LoadAdapter):
    load_inplace: bool = True
    pinned: bool = False  # every adapter stays in memory
    weight_version: Version = ""  # prime-rl's step

    async def make(self, updates: Updates) -> None:
        check_name("weight_version", self.weight_version)
        await super().make(updates)
        if self.weight_version:
            await updates.rename(self.weight_version)


CHANGES: list[tuple[str, str, type[Change]]] = [
    ("/update_weights_from_disk", "Load weights from a folder (SGLang)", UpdateFromDisk),
    ("/update_weights", "Load weights from a folder (prime-rl)", UpdateFromFolder),
    ("/init_weights_update_group", "Join a trainer's torch.distributed group (SGLang)", JoinGroup),
    ("/update_weights_from_distributed", "Receive a bucket of weights (SGLang)", UpdateFromGroup),
    ("/destroy_weights_update_group", "Leave that group (SGLang)", LeaveGroup),
    ("/begin_weight_update", "Drop the buckets so far (SGLang)", BeginUpdate),
    ("/end_weight_update", "Apply the buckets so far (SGLang)", EndUpdate),
    ("/update_weight_version", "Rename the weights (SGLang, vLLM)", RenameWeights),
    ("/pause", "Pause (vLLM); the fields may be in the query", Pause),
    ("/pause_generation", "Pause (SGLang)", PauseGeneration),
    ("/resume", "Resume (vLLM)", Resume),
    ("/continue_generation", "Resume (SGLang)", Resume),
    ("/abort_requests", "End these requests, or all (vLLM)", AbortRequests),
    ("/abort_request", "End a request, or all (SGLang)", AbortRequest),
    ("/v1/load_lora_adapter", "Load an adapter (vLLM)", LoadAdapter),
    ("/load_lora_adapter", "Load or replace an adapter (SGLang, prime-rl)", ReplaceAdapter),
    ("/v1/unload_lora_adapter", "Unload an adapter (vLLM)", UnloadAdapter),
    ("/unload_lora_adapter", "Unload an adapter (SGLang)", UnloadAdapter),
]
_OTHER_WAYS = "Use a folder, /init_weights_update_group or the Python client."
# What a 404 says about routes that other servers have.
ABSENT = {path: "Start the server with --allow-updates." for path, _, _ in CHANGES} | {
    "/update_weights_from_tensor": f"Its body is a pickle, and none is ever read. {_OTHER_WAYS}",
    "/init_weight_transfer_engine": f"vLLM's transfer by NCCL is not supported. {_OTHER_WAYS}",
    "/init_broadcaster": f"Its transfer sends pickles, and none is ever read. {_OTHER_WAYS}",
}


def change_endpoint(updates: Updates, schema: type[Change], stall_s: float) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            data = await _body(request, stall_s)
            change = await asyncio.to_thread(parse, data, len(data), schema, dict(request.query_params))
            message = await asyncio.shield(change.make(updates))  # a change is never half made
        except SplitfillError as error:
            traceback.clear_frames(error.__traceback__)  # or a refused bundle waits for the garbage collector
            return error_response(error.http_status, str(error), beside={"success": False, "message": str(error)})
        reply: dict[str, Any] = {"success": True, "message": message or "Done.", "status": "ok"}
        return json_response(reply)

    return answer


async def _body(request: Request, stall_s: float) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(stall_s):
            while (message := await request.receive())["type"] != "http.disconnect":
                data += message["body"]
                if len(data) > _MOST_BODY_BYTES:
                    raise TooLargeError(f"The body is over {_MOST_BODY_BYTES >> 20} MiB. Send smaller buckets.")
                if not message["more_body"]:
                    return bytes(data).strip() or b"{}"
    except TimeoutError:
        raise StalledError(f"The body took over {stall_s:g} s (--stall-timeout).") from None
    raise InvalidRequestError("The body was cut short.")
