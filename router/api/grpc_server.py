"""The public gRPC API."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from common.net.links import LINK_ERRORS, new_server
from common.net.security import Guard
from common.protocol.jobs import PROMPT
from router.requests.calls import Call, Calls, Part, request_id
from router.requests.items import item_scores, prepare_items
from router.requests.reading import Span
from router.requests.validation import MAX_BODY_BYTES
from splitfill._messages import FINISH_REASONS
from splitfill.errors import SplitfillError
from splitfill.v1 import inference_pb2 as pb
from splitfill.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
# A batch can be twice this, and stock clients take 4 MiB.
_REPLY_BYTES = 1 << 20
# gRPC cancels calls at random once this many wait to be accepted; its default is 1,000.
_PENDING_CALLS = 100_000
_REASON_CODES: dict[str | None, Any] = {name: code for code, name in FINISH_REASONS.items()}


def public_server(calls: Calls, guard: Guard) -> grpc.aio.Server:
    server = new_server(
        [
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
            ("grpc.server.max_pending_requests", _PENDING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
        ],
        guard,
    )
    add_InferenceServicer_to_server(_Inference(calls), server)
    reflection.enable_server_reflection([SERVICE_NAME, "grpc.health.v1.Health", reflection.SERVICE_NAME], server)
    return server


class _Inference(InferenceServicer):
    """Handlers write instead of yielding: a generator's `finally` may wait for garbage collection."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    async def Describe(self, request: pb.DescribeRequest, context: Any) -> pb.ModelInfo:
        model = self._calls.model
        return pb.ModelInfo(
            name=model.name,
            max_model_len=model.max_model_len,
            vocab_size=model.vocab_size,
            has_tokenizer=model.vocabulary is not None,
        )

    async def Score(self, request: pb.ScoreRequest, context: Any) -> None:  # type: ignore[override]
        whole = pb.GenerateRequest(
            prompts=request.prompts,
            sampling=pb.Sampling(max_tokens=0, temperature=1),
            prompt_scores=request.options,
            return_text=request.return_text,
            cache_salt=request.cache_salt,
        )
        await self._answer(whole, context, with_outputs=False)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:  # type: ignore[override]
        await self._answer(request, context, with_outputs=True)

    async def ScoreItems(self, request: pb.ScoreItemsRequest, context: Any) -> None:  # type: ignore[override]
        jobs = partial(prepare_items, request, self._calls.model)
        await _stream(partial(self._calls.start_prepared, jobs), item_scores, context)

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Any) -> pb.FlushCacheReply:
        self._calls.dispatcher.fleet.flush_cache()
        return pb.FlushCacheReply()

    async def _answer(self, request: pb.GenerateRequest, context: Any, with_outputs: bool) -> None:
        async def replies(call: Call) -> AsyncIterator[pb.Reply]:
            async for batch in call.batches(_REPLY_BYTES):
                reply = pb.Reply(request_id=call.id)
                for part in batch:
                    _add(reply, part, with_outputs, request.return_text)
                yield reply

        await _stream(partial(self._calls.start, request), replies, context)


async def _stream(
    start: Callable[..., Awaitable[Call]], messages: Callable[[Call], AsyncIterator[object]], context: Any
) -> None:
    call_id = request_id(dict(context.invocation_metadata()).get("x-request-id"))
    context.set_trailing_metadata((("x-request-id", call_id),))
    try:
        with closing(await start(call_id=call_id)) as call:
            async for message in messages(call):
                await context.write(message)
    except SplitfillError as error:
        await context.abort(grpc.StatusCode[error.grpc_status], str(error))
    except LINK_ERRORS:
        pass  # the client has left


def _add(reply: pb.Reply, part: Part, with_outputs: bool, with_text: bool) -> None:
    index, content = part
    if not isinstance(content, Span):
        reply.parts.add(prompt_index=index, usage=pb.Usage(**vars(content)))
    elif content.choice == PROMPT:
        _fill(reply.parts.add(prompt_index=index).prompt, content, with_text)
    elif with_outputs:
        output = reply.parts.add(prompt_index=index).output
        output.choice, output.finish_reason = content.choice, _REASON_CODES.get(content.finish_reason, 0)
        _fill(output.span, content, with_text)


def _fill(message: pb.Span, span: Span, with_text: bool) -> None:
    # A packed column is its raw bytes behind a header. Parsing that is a copy; `extend` boxes every number.
    encoded = []
    for name in span.records.dtype.names or ():
        column = span.records[name].tobytes()
        encoded += [_packed_header(name, len(column)), column]
    message.MergeFromString(b"".join(encoded))
    message.start = span.start
    if with_text and span.texts:
        message.texts.extend(span.texts)


@lru_cache(maxsize=4096)
def _packed_header(field: str, size: int) -> bytes:
    header = [pb.Span.DESCRIPTOR.fields_by_name[field].number << 3 | 2]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
