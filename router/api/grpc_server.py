"""The public gRPC API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import grpc
import numpy as np
from grpc_reflection.v1alpha import reflection

from common.net.links import LINK_ERRORS, new_server
from common.net.security import Guard
from common.protocol.jobs import PROMPT
from common.protocol.masks import ids_of
from common.protocol.records import MASKS, Records
from router import work
from router.api.grpc_arrivals import WINDOW_BYTES, Arrivals
from router.api.grpc_messages import Received, varint
from router.api.grpc_training import TRAINING, training_handler
from router.budget import Claim
from router.fleet import commands
from router.requests.calls import Call, Calls, Deadline, Part, request_id
from router.requests.documents import DocumentScoring
from router.requests.items import item_scores, prepare_items
from router.requests.limits import MAX_BODY_BYTES
from router.requests.reading import Span
from router.requests.rerank import Reranking
from router.requests.sizes import GROWTH
from router.updates.cluster import Updates
from splitfill._messages import FINISH_REASONS
from splitfill.errors import DeadlineExceededError, SplitfillError
from splitfill.settings import Settings
from splitfill.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
# A batch can be twice this, and stock clients take 4 MiB.
_REPLY_BYTES = 1 << 20
# Other work gets a turn after each reply, so a part counts this much more, and its bytes several times.
_PART_BYTES, _PART_WEIGHT = 4 << 10, 4
# gRPC cancels calls at random once this many wait to be accepted; its default is 1,000.
_PENDING_CALLS = 100_000
# HTTP/2 lets this much leave before a client reads.
_NEVER_STALLS_BYTES = 16 << 10
_REASON_CODES: dict[str | None, Any] = {name: code for code, name in FINISH_REASONS.items()}
_Replies = Callable[[Call], AsyncIterator[Any]]

logger = logging.getLogger(__name__)


def public_server(calls: Calls, updates: Updates | None, guard: Guard, settings: Settings) -> grpc.aio.Server:
    server = new_server(
        [
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
            ("grpc.server.max_pending_requests", _PENDING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
            ("grpc.server_max_unrequested_time_in_server", 3600),  # seconds; the default cancels a burst at 30
            ("grpc.max_connection_idle_ms", int(1000 * settings.idle_timeout)),
            ("grpc.server_handshake_timeout_ms", int(1000 * settings.idle_timeout)),
            ("grpc.http2.bdp_probe", 0),  # it would widen the window to megabytes
            ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ],
        guard,
    )
    service = _Inference(calls, settings)
    # On the wire one message is a stream of one. As a stream, it is read when the handler says so, and not parsed.
    handlers: dict[str, Any] = {
        method.name: grpc.stream_stream_rpc_method_handler(partial(service.answer, getattr(pb, method.input_type.name)))
        for method in pb.DESCRIPTOR.services_by_name["Inference"].methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
    server.add_generic_rpc_handlers([training_handler(updates, settings.stall_timeout)])
    listed = [SERVICE_NAME, *([TRAINING.full_name] if updates else []), "grpc.health.v1.Health"]
    reflection.enable_server_reflection([*listed, reflection.SERVICE_NAME], server)
    return server


class _Inference:
    """The handler writes instead of yielding: a generator's `finally` may wait for garbage collection."""

    def __init__(self, calls: Calls, settings: Settings) -> None:
        self._calls, self._most_jobs = calls, settings.max_requests
        self._stall_s = min(settings.stall_timeout, settings.request_timeout or settings.stall_timeout)
        self._arrivals = Arrivals(calls.budget, settings)

    async def _describe(self) -> pb.ModelInfo:
        model = self._calls.model
        return pb.ModelInfo(
            name=model.name,
            max_model_len=model.max_model_len,
            vocab_size=model.vocab_size,
            has_tokenizer=model.vocabulary is not None,
            adapters=sorted(model.adapters()),
        )

    async def _flush_cache(self) -> pb.FlushCacheReply:
        await commands.flush_cache(self._calls.dispatcher)
        return pb.FlushCacheReply()

    async def answer(self, kind: Any, _: object, context: Any) -> None:
        call_id = request_id(dict(context.invocation_metadata()).get("x-request-id"))
        context.set_trailing_metadata((("x-request-id", call_id),))
        deadline = self._calls.deadline()
        try:
            with closing(self._calls.budget.claim()) as claim:
                if kind in (pb.DescribeRequest, pb.FlushCacheRequest):
                    await self._arrivals.read(context, claim)
                    reply = await (self._describe() if kind is pb.DescribeRequest else self._flush_cache())
                    await context.write(reply.SerializeToString())
                    return
                with self._calls.admitting(call_id):
                    call, replies = await deadline.meet(self._start(kind, context, claim, call_id, deadline))
                with closing(call):
                    await self._send(context, replies(call))
        except SplitfillError as error:
            _fail(context, error)
        except TimeoutError:
            logger.warning("Dropped a client that read nothing for %g s (--stall-timeout).", self._stall_s)
            _fail(context, DeadlineExceededError(f"The client read nothing for {self._stall_s:g} s (--stall-timeout)."))
        except LINK_ERRORS:
            pass  # the client has left

    async def _send(self, context: Any, replies: AsyncIterator[Any]) -> None:
        """Raises TimeoutError when a write stalls. One timer watches them all, since one for each would slow tokens."""
        loop, first = asyncio.get_running_loop(), True
        writing_since_s: float | None = None
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            due_s = (writing_since_s or loop.time()) + self._stall_s
            if due_s <= loop.time():
                stall.reschedule(due_s)
            else:
                timer = loop.call_at(due_s, look)

        timer = loop.call_later(self._stall_s, look)
        try:
            async with asyncio.timeout(None) as stall:
                async for reply in replies:
                    data, writing_since_s = reply.SerializeToString(), loop.time()
                    # gRPC cannot end a call whose headers wait in a stalled write.
                    if first and len(data) > _NEVER_STALLS_BYTES:
                        await context.send_initial_metadata(())
                    await context.write(data)
                    first, writing_since_s = False, None
        finally:
            timer.cancel()

    async def _start(
        self, kind: Any, context: Any, claim: Claim, call_id: str, deadline: Deadline
    ) -> tuple[Call, _Replies]:
        calls, data = self._calls, await self._arrivals.read(context, claim)
        size = len(data)
        await claim.reserve((1 + GROWTH) * size)
        received = await work.run(claim, size, partial(Received, kind, data, calls.model))
        if kind is pb.ScoreItemsRequest:
            items = received.items()
            jobs = partial(prepare_items, received.message, calls.model, items=items)
            return await calls.start(jobs, size + 64 * len(items), claim, call_id, deadline), item_scores
        if kind is pb.RerankRequest:
            asked = received.message
            reranking = Reranking(asked, [asked.query], asked.documents, calls.model)
            call = await calls.start(reranking.jobs, size + reranking.repeated_bytes, claim, call_id, deadline)
            return call, reranking.replies
        if kind is pb.ScoreDocumentsRequest:
            pool_tokens = calls.dispatcher.fleet.longest_prefill()
            scoring = DocumentScoring(received.message, received.documents(), calls.model, self._most_jobs, pool_tokens)
            # Never on the event loop: even a short document can have many windows or turns.
            call = await calls.start(scoring.jobs, size + work.INLINE_BYTES, claim, call_id, deadline, apart=True)
            return call, partial(_document_replies, scoring)
        query = received.query()
        replies = partial(_replies, with_outputs=kind is pb.GenerateRequest, with_text=query.return_text)
        return await calls.start(calls.jobs([query]), size, claim, call_id, deadline), replies


def _fail(context: Any, error: SplitfillError) -> None:
    """Not `abort`, whose exception would keep the request's memory until the next garbage collection."""
    context.set_code(grpc.StatusCode[error.grpc_status])
    context.set_details(str(error))


async def _replies(call: Call, with_outputs: bool, with_text: bool) -> AsyncIterator[pb.Reply]:
    async for batch in call.batches(_REPLY_BYTES):
        reply = pb.Reply(request_id=call.id)
        for part in batch:
            _add(reply, part, with_outputs, with_text)
        yield reply


async def _document_replies(scoring: DocumentScoring, call: Call) -> AsyncIterator[pb.DocumentsReply]:
    async for results in scoring.results(call):
        reply, size = pb.DocumentsReply(), 0
        for index, content in results:
            part = reply.parts.add(index=index)
            if isinstance(content, Span):
                _fill(part.scores if content.scored else part.tokens, content, with_text=True)
                part.top_texts.extend(scoring.top_texts(content))
            elif isinstance(content, str):
                part.error = content
            else:
                part.totals.CopyFrom(content)
            if (size := size + _PART_BYTES + _PART_WEIGHT * part.ByteSize()) >= _REPLY_BYTES:
                yield reply
                reply, size = pb.DocumentsReply(), 0
                await asyncio.sleep(0)
        if reply.parts:
            yield reply


def _add(reply: pb.Reply, part: Part, with_outputs: bool, with_text: bool) -> None:
    index, content = part
    if not isinstance(content, Span):
        reply.parts.add(prompt_index=index, usage=pb.Usage(**vars(content)))
    elif content.choice == PROMPT:
        _fill(reply.parts.add(prompt_index=index).prompt, content, with_text)
    elif with_outputs:
        output = reply.parts.add(prompt_index=index).output
        output.choice, output.finish_reason = content.choice, _REASON_CODES.get(content.finish_reason, 0)
        output.weight_version = content.version
        _fill(output.span, content, with_text)


def _fill(message: pb.Span, span: Span, with_text: bool) -> None:
    # A packed column is its raw bytes behind a header. Parsing that is a copy; `extend` boxes every number.
    encoded = []
    for name, column in _columns(span.records):
        encoded += [_packed_header(name, len(column)), column]
    message.MergeFromString(b"".join(encoded))
    message.start = span.start
    if with_text and span.texts:
        message.texts.extend(span.texts)


def _columns(records: Records) -> Iterator[tuple[str, bytes]]:
    for name in records.dtype.names or ():
        if name == MASKS:
            masks = list(map(ids_of, records[name]))
            yield "mask_ids", b"".join(ids.tobytes() for ids in masks)
            yield "mask_sizes", np.array(list(map(len, masks)), np.int32).tobytes()
        else:
            yield name, records[name].tobytes()


@lru_cache(maxsize=4096)
def _packed_header(field: str, size: int) -> bytes:
    return varint(pb.Span.DESCRIPTOR.fields_by_name[field].number << 3 | 2) + varint(size)
