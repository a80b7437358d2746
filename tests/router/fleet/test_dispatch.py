import numpy as np
import pytest

from common.protocol.jobs import PROMPT, Job, Lease, Sampling, Scoring
from common.protocol.messages import Event, Fragment, Identity, Load, Outcome
from common.protocol.records import TOKENS_ONLY, Columns, bare
from router.fleet.dispatch import DELIVERY_TIMEOUT_S, WORKER_WAIT_S, Dispatcher
from router.fleet.placement import WINDOW, Fleet, Peer
from router.fleet.request import Request
from splitfill.errors import InvalidRequestError, OverloadedError, UnavailableError


class Router:
    """Workers are named p... or d..., and given with their weights."""

    def __init__(self, max_requests=50_000, max_worker_losses=3, **weights):
        self.peers = {name: Peer("prefill" if name[0] == "p" else "decode", name) for name in weights}
        self.dispatcher = Dispatcher(Fleet({}, list(self.peers.values())), "router", max_requests, max_worker_losses)
        self.sent, self._clock = [], 0
        for name, version in weights.items():
            self.attach(name, version)

    def attach(self, name, version):
        identity = Identity({"weights": version}, 1000, 16)
        self.dispatcher.worker_attached(self.peers[name], identity, lambda command: self.sent.append((name, command)))

    def submit(self, tokens=(1, 2, 3), max_tokens=0, scored=True):
        self._clock += 1
        job = Job(
            Lease(f"r{self._clock}", 0),
            np.array(tokens, np.int32),
            len(tokens),
            (0,) if max_tokens else (),
            Sampling(max_tokens),
            Scoring(Columns(scored)),
            arrival_s=self._clock,
        )
        self.dispatcher.submit([request := Request(job, lambda _: None)])
        return request

    def jobs(self):
        """The jobs sent since the last call, with the worker of each."""
        self.dispatcher.place()
        sent, self.sent = self.sent, []
        return [(name, job) for name, job in sent if isinstance(job, Job)]

    def event(self, name, job, outcome, **details):
        self.dispatcher.on_event(self.peers[name], Event(job.lease, outcome, **details))

    def start_decoding(self, token=9):
        ((decode, job),) = self.jobs()
        self.event(decode, job, Outcome.RESERVED)
        ((prefill, _),) = self.jobs()
        self.event(prefill, job, Outcome.ADMITTED)
        self.event(decode, job, Outcome.FILLED)
        position = range(len(job.tokens), len(job.tokens) + 1)
        self.dispatcher.on_fragment(Fragment(job.lease, 0, position, TOKENS_ONLY, bare(np.array([token], np.int32))))
        return prefill, decode, job


def test_a_resumed_attempt_carries_the_log_the_prompt_length_and_the_age():
    router = Router(p="v1", d="v1")
    request = router.submit(max_tokens=100, scored=False)
    for retractions in range(20):  # far more than the losses allowed
        _, _, job = router.start_decoding()
        assert job.tokens.tolist() == [1, 2, 3] + [9] * retractions
        assert (job.prompt_length, job.arrival_s) == (3, request.job.arrival_s)
        router.event("d", job, Outcome.RETRACTED, choice=0)
    assert not request.ended and router.dispatcher.retractions == 20


def test_during_an_upgrade_matching_workers_pair_and_a_request_keeps_its_weights():
    router = Router(p1="old", p2="new", d1="new", d2="old", d3="newer")
    requests, pairs = [], []
    for _ in range(4):
        requests.append(router.submit(max_tokens=100, scored=False))
        pairs.append(router.start_decoding()[:2])
    assert set(pairs) == {("p1", "d2"), ("p2", "d1")}
    router.dispatcher.worker_lost(router.peers["d2"], "stopped")
    router.attach("d2", "new")
    assert not router.jobs()
    router.dispatcher.tick(WORKER_WAIT_S + 1)
    for request, pair in zip(requests, pairs, strict=True):
        assert ("weights that it began with" in str(request.error)) == (pair == ("p1", "d2"))


def test_workers_that_differ_are_never_paired_and_the_field_is_named():
    router = Router(p="v1", d="v2")
    request = router.submit(max_tokens=5)
    assert not router.jobs()
    router.dispatcher.tick(WORKER_WAIT_S + 1)
    assert isinstance(request.error, UnavailableError) and "weights differs (v1 and v2)" in str(request.error)


@pytest.mark.parametrize("allowed", [0, 3])
def test_worker_losses_are_bounded(allowed):
    router = Router(max_worker_losses=allowed, p="v1")
    request = router.submit()
    for _ in range(allowed + 1):
        assert len(router.jobs()) == 1 and not request.ended
        router.dispatcher.worker_lost(router.peers["p"], "killed")
        router.attach("p", "v1")
    assert not router.jobs() and "--max-worker-losses" in str(request.error)


def test_a_gap_after_the_worker_is_done_is_retried_and_then_an_error():
    router = Router(max_worker_losses=1, p="v1")
    request = router.submit()
    for round_number in (1, 2):
        ((_, job),) = router.jobs()
        router.event("p", job, Outcome.DONE)
        router.dispatcher.tick(round_number * (DELIVERY_TIMEOUT_S + 1))
    assert "still missing" in str(request.error)


def test_a_fragment_about_other_tokens_fails_the_request():
    router = Router(p="v1")
    request = router.submit()
    ((_, job),) = router.jobs()
    router.dispatcher.on_fragment(
        Fragment(job.lease, PROMPT, range(1, 3), Columns(True), np.zeros(2, Columns(True).dtype))
    )
    assert "other tokens" in str(request.error)


def test_the_queue_is_deep_and_then_refuses():
    router = Router(max_requests=10_000, p="v1", d="v1")
    requests = [router.submit(max_tokens=5) for _ in range(9_999)]
    router.submit()  # needs no decode worker, so it does not wait behind the others
    assert [name for name, _ in router.jobs()] == ["d"] * WINDOW + ["p"]
    with pytest.raises(OverloadedError, match="--max-requests"):
        router.submit()
    router.dispatcher.remove(requests[0])
    router.submit(max_tokens=5)
    assert [job.lease for _, job in router.jobs()] == [requests[WINDOW].job.lease]


def test_what_can_never_fit_is_refused_at_once():
    with pytest.raises(InvalidRequestError, match=r"16003 tokens, but a pool holds 16000.*--kv-tokens"):
        Router(p="v1", d="v1").submit(max_tokens=16_000)
    with pytest.raises(InvalidRequestError, match="no decode worker"):
        Router(p="v1").submit(max_tokens=2)


def test_a_draining_worker_gets_nothing_new():
    router = Router(p1="v1", p2="v1")
    router.peers["p1"].load = Load(draining=True)
    for _ in range(3):
        router.submit()
    assert {name for name, _ in router.jobs()} == {"p2"}


def test_a_request_goes_where_its_prefix_is_unless_that_group_is_far_behind():
    router = Router(p1="v1", p2="v1")
    for ending in range(4):
        for context in range(4):
            router.submit([context] * 320 + [ending] * 8)
    homes = {(int(job.tokens[0]), name) for name, job in router.jobs()}
    assert len(homes) == 4 and {name for _, name in homes} == {"p1", "p2"}

    home = dict(homes)[0]
    for number in range(6):
        router.submit([0] * 320 + [100 + number] * 1000)
    names = [name for name, _ in router.jobs()]
    assert names[0] == home and set(names) == {"p1", "p2"}
