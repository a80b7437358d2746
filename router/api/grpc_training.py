"""The gRPC calls that change the server. They are outside the budget, which a pause may have filled."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from common.net.bundles import BundleWriter
from router.updates import uploads
from router.updates.cluster import Updates
from splitfill.errors import DeadlineExceededError, InvalidRequestError, SplitfillError
from splitfill.v1 import inference_pb2 as pb

TRAINING = pb.DESCRIPTOR.services_by_name["Training"]


def training_handler(updates: Updates | None, stall_s: float) -> grpc.GenericRpcHandler:
    async def answer(method: Callable[[Updates, AsyncIterator[Any]], Awaitable[Any]], _: object, context: Any) -> Any:
        try:
            if not updates:
                raise InvalidRequestError("This server cannot be changed. Start it with --allow-updates.")
            reply = await asyncio.shield(method(updates, _messages(context, stall_s)))  # a change is never half made
            return reply.SerializeToString()
        except SplitfillError as error:
            traceback.clear_frames(error.__traceback__)  # or a refused bundle waits for the garbage collector
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))

    handlers: dict[str, Any] = {
        method.name: grpc.stream_unary_rpc_method_handler(
            partial(answer, _upload if method.client_streaming else _change),
            getattr(pb, method.input_type.name).FromString,
        )
        for method in TRAINING.methods
    }
    return grpc.method_handlers_generic_handler(TRAINING.full_name, handlers)


async def _messages(context: Any, stall_s: float) -> AsyncIterator[Any]:
    """The end of the stream is an error, since gRPC shows a cancelled call and a complete one alike."""
    while True:
        try:
            message = await asyncio.wait_for(context.read(), stall_s)
        except TimeoutError:
            raise DeadlineExceededError(f"Nothing came for {stall_s:g} s (--stall-timeout).") from None
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            message = grpc.aio.EOF
        if message is grpc.aio.EOF:
            raise InvalidRequestError("The call ended before its last message, so nothing was changed.")
        yield message


async def _upload(updates: Updates, pieces: AsyncIterator[pb.WeightsPiece]) -> pb.Weights:
    writer, names, data = BundleWriter(), set[str](), (piece.data async for piece in pieces)
    while not (piece := await anext(pieces)).HasField("commit"):
        if not piece.HasField("tensor"):
            raise InvalidRequestError("More bytes came than the last tensor's type and shape take.")
        item = uploads.described(piece.tensor.name, piece.tensor.dtype, piece.tensor.shape)
        if item.name in names:
            raise InvalidRequestError(f"The update has {item.name} twice.")
        names.add(item.name)
        await uploads.receive(writer, item, data)
    bundle = await asyncio.to_thread(writer.finish)
    return pb.Weights(version=await updates.update_weights(bundle, piece.commit.version))


async def _change(updates: Updates, messages: AsyncIterator[Any]) -> Any:
    match request := await anext(messages):
        case pb.LoadWeightsRequest():
            return pb.Weights(version=await updates.load_weights(request.folder, request.version))
        case pb.PauseRequest():
            await updates.pause(request.mode or "abort")
        case pb.ResumeRequest():
            await updates.resume()
        case pb.AbortRequest():
            await updates.abort(request.request_ids)
        case pb.LoadAdapterRequest():
            await updates.load_adapter(request.name, request.folder)
        case pb.UnloadAdapterRequest():
            await updates.unload_adapter(request.name)
    return pb.Done()
