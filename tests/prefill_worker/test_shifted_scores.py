"""A request that leaves while its step is in flight must not shift the scores of the others."""

import itertools

import numpy as np
import pytest
import torch

from common.cache.pages import PageAllocator
from common.cache.state import WHOLE, LayerState, StateLayout, TokenTensor
from common.engine.backends.cpu import cpu_backend
from common.engine.engine import Engine
from common.engine.models.base import Model, ModelConfig
from common.engine.pool import KvPool
from common.protocol.jobs import Job, Lease, Sampling, Scoring
from common.protocol.messages import Cancel, Event, Fragment, Identity, Outcome
from common.protocol.records import Columns
from prefill_worker.prompt import StepLimits
from prefill_worker.runner import PrefillRunner
from prefill_worker.scheduler import PrefillScheduler
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Fleet, Peer
from router.fleet.request import Request
from router.requests.items import prepare_items
from router.requests.model import ServedModel
from splitfill.v1 import inference_pb2 as pb

VOCABULARY = 64


class Scripted(Model):
    """After token t, token t + 1 has logprob -t."""

    def __init__(self, ops):
        super().__init__(ops, ModelConfig(vocab_size=VOCABULARY, hidden_size=VOCABULARY, tied=False))
        self.allocate(torch.device("cpu"), {"lm_head.weight": torch.float32})
        self.load("lm_head.weight", torch.eye(VOCABULARY))

    def forward(self, tokens, step):
        logits = torch.full((len(tokens), VOCABULARY), -1e4)
        logits[:, 0] = (-(-tokens.float()).exp()).log1p()
        return logits.scatter_(1, tokens[:, None] + 1, -tokens[:, None].float())


@pytest.fixture(scope="module")
def engine():
    backend, layout = cpu_backend(), StateLayout([LayerState((TokenTensor("kv", (4,), "float32"),))])
    return Engine(backend, Scripted(backend.ops), KvPool(layout, {WHOLE: 16}, 16, backend.device.torch))


def job(name, tokens, scored=True):
    scoring = Scoring(Columns(logprob=scored))
    return Job(Lease(name, 0), np.array(tokens, np.int32), len(tokens), (0,), Sampling(1, temperature=0), scoring)


def multi_item_jobs():
    items = [pb.Item(continuation=pb.Prompt(tokens=pb.TokenIds(ids=ids))) for ids in ([12, 13], [12])]
    request = pb.ScoreItemsRequest(context=pb.Prompt(tokens=pb.TokenIds(ids=[10, 11])), items=items)
    return [each.job for each in prepare_items(request, ServedModel("m", VOCABULARY, 64, {}, None), "items", 0)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("skipped_kind", ["scored", "unscored", "multi-item"])
@pytest.mark.parametrize("how", ["retracted", "aborted", "finished"])
def test_the_others_keep_their_own_scores(engine, order, skipped_kind, how):
    skipped = multi_item_jobs() if skipped_kind == "multi-item" else [job("first", [1, 2], skipped_kind == "scored")]
    groups = [skipped, [job("second", [30, 31, 32])], [job("plain", [20, 21], scored=False)]]
    requests = {each.lease.request: Request(each, lambda _: None) for at in order for each in groups[at]}
    peer, commands = Peer("prefill", "p"), []
    dispatcher = Dispatcher(Fleet({}, [peer]), "router", 10, 3)
    dispatcher.worker_attached(peer, Identity({}, 16, 16), commands.append)
    pages = PageAllocator(16, 16)
    scheduler = PrefillScheduler(
        pages, StepLimits(64), lambda _, event: dispatcher.on_event(peer, event), lambda _: False
    )
    for request in requests.values():
        dispatcher.submit([request])
    dispatcher.place()
    for command in commands:
        scheduler.add(command)
    plan = scheduler.plan()
    plan.chunks.sort(key=lambda chunk: list(requests).index(chunk.job.lease.request))
    assert len(plan.chunks) == len(requests)
    collect = PrefillRunner(engine, caching=True).launch(plan)

    for each in skipped:
        request = requests[each.lease.request]
        if how == "retracted":
            dispatcher.on_event(peer, Event(each.lease, Outcome.RETRACTED))
        elif how == "finished" and each.choices:
            dispatcher.stop_choice(request, 0)
        else:
            dispatcher.remove(request)
        scheduler.cancel(Cancel(each.lease))
    for _, result in collect():
        assert isinstance(result, Fragment)
        dispatcher.on_fragment(result)
    scheduler.record(plan, [])

    np.testing.assert_allclose(requests["second"].prompt.read(0, 3)["logprobs"], [np.nan, -30, -31], atol=1e-5)
    assert requests["second"].ended and requests["plain"].ended
    assert not any(requests[each.lease.request].has_results for each in skipped)
    assert scheduler.load().kv_pages_used == 0
