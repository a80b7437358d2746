"""The router, as a service."""

import asyncio
import logging
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckResponse

from common.checkpoint import Checkpoint
from common.checkpoint.tokenizer import read_tokenizer
from common.net.bundles import Bundles
from common.net.intake import Intake
from common.net.links import listening, new_server, until_one_ends
from common.net.security import public_guard
from common.protocol.jobs import Lease
from common.protocol.messages import Fragment, KvFrame
from common.runtime.process import Lifecycle
from router.api import open_files
from router.api.grpc_server import SERVICE_NAME, public_server
from router.budget import Budget, default_bytes
from router.fleet.discovery import Discovery
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Fleet
from router.requests.calls import Calls
from router.requests.defaults import read_defaults
from router.requests.model import ServedModel
from router.text.chat_template import ChatTemplate
from router.text.replies.format import ReplyFormat
from router.text.rerank_template import RerankTemplate
from router.text.vocabulary import Vocabulary
from router.updates.cluster import Updates
from splitfill._addresses import join_address
from splitfill._internal.cluster_pb2_grpc import add_BundlesServicer_to_server, add_IntakeServicer_to_server
from splitfill.errors import SplitfillError, StartupError, UnavailableError
from splitfill.settings import Assignment, Settings

_TICK_S = 0.1
# For the last replies to leave their sockets.
_GRACE_S = 2.0
# After each system call the event loop waits this long for the GIL, if a thread has it. Python's default is 5 ms.
_SWITCH_S = 0.001


async def serve(assignment: Assignment, lifecycle: Lifecycle) -> None:
    settings = assignment.settings
    open_files.raise_limit()
    sys.setswitchinterval(_SWITCH_S)
    checkpoint = Checkpoint(settings)
    model = _served_model(checkpoint, settings)
    if settings.log_requests:
        logging.getLogger(Calls.__module__).setLevel(logging.INFO)
    guard = public_guard(settings)
    lifecycle.fingerprint.update(checkpoint.fingerprint())
    fleet = Fleet(lifecycle.fingerprint, [], settings.prefix_cache, prefill_tokens=0 if model.denoises else 1)
    model = replace(model, adapters=fleet.ledger.adapter_names)
    dispatcher = Dispatcher(fleet, assignment.address, settings.max_requests, settings.max_worker_losses)
    dispatcher.tick(time.monotonic())
    discovery = Discovery(dispatcher, assignment.prefill_addresses, assignment.decode_addresses)
    budget = Budget((settings.memory_budget_mib or 0) << 20 or default_bytes(), settings.max_requests)
    calls = Calls(model, dispatcher, budget, settings.request_timeout)
    updates = Updates(dispatcher, settings.name, checkpoint.config) if settings.allow_updates else None

    async with AsyncExitStack() as servers:
        if calls.trials:
            servers.callback(calls.trials.close)
        intake, public = new_server(), public_server(calls, updates, guard, settings)
        add_IntakeServicer_to_server(_intake(dispatcher), intake)
        add_BundlesServicer_to_server(updates.bundles if updates else Bundles(), intake)
        await servers.enter_async_context(listening(intake, assignment.address))
        public_address = join_address(settings.host, settings.grpc_port)
        _, health = await servers.enter_async_context(listening(public, public_address, guard))
        if settings.http:
            from router.api.http.server import serving_http  # a router for gRPC alone needs no HTTP library

            await servers.enter_async_context(serving_http(calls, updates, settings, _GRACE_S))
        await until_one_ends(
            discovery.run(),
            *([updates.run()] if updates else []),
            open_files.watch(),
            _keep_time(calls, health, lifecycle, launched=assignment.status_fd is not None),
            _drain(calls, lifecycle, settings.drain_timeout),
        )
        await public.stop(_GRACE_S)


def _served_model(checkpoint: Checkpoint, settings: Settings) -> ServedModel:
    tokenizer = read_tokenizer(checkpoint.files)
    vocabulary = template = eos = reranking = replies = None
    if tokenizer is not None:
        vocabulary, eos = Vocabulary(tokenizer.backend_tokenizer, checkpoint.vocab_size), tokenizer.eos_token_id
        template = ChatTemplate.of(tokenizer, checkpoint.model_type, settings.chat_template)
        reranking = RerankTemplate.of(settings.model, vocabulary, template, settings.rerank_template)
        source, own = template.source if template else "", tokenizer.response_template
        replies = ReplyFormat.of(source, own, vocabulary, settings.response_template)
    elif given := [name for name in ("chat", "rerank", "response") if getattr(settings, f"{name}_template")]:
        flag = f"--{given[0]}-template"
        raise StartupError(f"{flag} needs a tokenizer, and {checkpoint.name} has none. Add a tokenizer.json.")
    defaults, denoises = read_defaults(checkpoint, eos), checkpoint.denoising is not None
    if denoises and (settings.logprobs_mode != "raw_logprobs" or settings.return_sampling_mask):
        raise StartupError(
            f"{checkpoint.name} denoises whole blocks, so it has no scores as sampled and no sampling masks. "
            "Leave out --logprobs-mode and --return-sampling-mask."
        )
    return ServedModel(
        settings.name,
        checkpoint.vocab_size,
        checkpoint.max_model_len,
        defaults,
        vocabulary,
        template,
        denoises,
        may_load_adapters=settings.allow_updates,
        logprobs_mode=settings.logprobs_mode,
        temper_prompt_logprobs=settings.temper_prompt_logprobs,
        return_sampling_mask=settings.return_sampling_mask,
        rerank_template=reranking,
        reply_format=replies,
        bos_token_id=getattr(tokenizer, "bos_token_id", None),
        eos_token_id=eos,
    )


def _intake(dispatcher: Dispatcher) -> Intake:
    def fail(lease: Lease, message: str) -> None:
        dispatcher.fail(lease.request, SplitfillError(message))

    def receive(item: Fragment | KvFrame) -> None:
        if isinstance(item, Fragment):
            dispatcher.on_fragment(item)
            dispatcher.place()

    return Intake(receive, fail)


async def _keep_time(calls: Calls, health: Any, lifecycle: Lifecycle, launched: bool) -> None:
    was_serving, peers = None, calls.dispatcher.fleet.peers
    while True:
        calls.dispatcher.tick(time.monotonic())
        obstacle = calls.obstacle()
        if was_serving != (obstacle is None):
            was_serving = obstacle is None
            for service in ("", SERVICE_NAME):
                await health.set(service, HealthCheckResponse.NOT_SERVING if obstacle else HealthCheckResponse.SERVING)
        if not lifecycle.ready.is_set() and all(peer.send for peer in peers):
            # The launcher reports it, or replaces the workers that have older files. An update cures the other kind.
            if obstacle and launched and not any(peer.load.update_error for peer in peers):
                raise StartupError(obstacle)
            lifecycle.ready.set()
        await asyncio.sleep(_TICK_S)


async def _drain(calls: Calls, lifecycle: Lifecycle, timeout_s: float) -> None:
    await lifecycle.stopping.wait()
    calls.draining = True
    deadline = time.monotonic() + timeout_s
    while calls.open and time.monotonic() < deadline:
        await asyncio.sleep(_TICK_S)
    for call in list(calls.open):
        call.close(UnavailableError(f"The server stopped, after waiting {timeout_s:g} s (--drain-timeout)."))
