import numpy as np
import pytest

from common.protocol.jobs import PROMPT, Job, Lease, Sampling, Scoring
from common.protocol.messages import Control, Event, Fragment, Identity, Load, Outcome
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
        self.sent, self._clock, self._now_s = [], 0, 0
        self.dispatcher.tick(0)
        for name, version in weights.items():
            self.attach(name, version)

    def attach(self, name, version, pages=1000):
        identity = Identity({"weights": version}, pages, 16)
        self.dispatcher.worker_attached(self.peers[name], identity, lambda command: self.sent.append((name, command)))

    def submit(self, tokens=(1, 2, 3), max_tokens=0, scored=True, n=1):
        self._clock += 1
        job = Job(
            Lease(f"r{self._clock}", 0),
            np.array(tokens, np.int32),
            len(tokens),
            tuple(range(n)) if max_tokens else (),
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

    def wait(self, seconds, ticking=True):
        for step_s in [1] * int(seconds) if ticking else [seconds]:
            self._now_s += step_s
            self.dispatcher.tick(self._now_s)

    def lose(self, name):
        self.dispatcher.worker_lost(self.peers[name], "killed")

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
    router.lose("d2")
    router.attach("d2", "new")
    assert not router.jobs()
    router.wait(WORKER_WAIT_S + 1)
    for request, pair in zip(requests, pairs, strict=True):
        assert ("weights that it began with" in str(request.error)) == (pair == ("p1", "d2"))


def test_a_turn_goes_to_the_decode_worker_of_the_last_and_prefill_hears_what_that_holds():
    router, context = Router(p="v1", d1="v1", d2="v1"), list(range(100))
    router.submit(context, max_tokens=9)
    ((home, _),) = router.jobs()
    router.submit([*context, 7], max_tokens=9)
    ((decode, job),) = router.jobs()
    assert decode == home, "although the other one is idle"
    router.event(decode, job, Outcome.RESERVED, cached_tokens=100)
    assert [(name, job.kv_held) for name, job in router.jobs()] == [("p", 100)]
    for _ in range(4):
        router.submit(context, max_tokens=9)
    assert {name for name, _ in router.jobs()} == {"d1", "d2"}


def test_workers_that_differ_are_never_paired_and_the_field_is_named():
    router = Router(p="v1", d="v2")
    request = router.submit(max_tokens=5)
    assert not router.jobs()
    router.wait(WORKER_WAIT_S + 1)
    assert isinstance(request.error, UnavailableError) and "weights differs (v1 and v2)" in str(request.error)


@pytest.mark.parametrize("allowed", [0, 3])
def test_worker_losses_are_bounded(allowed):
    router = Router(max_worker_losses=allowed, p="v1")
    request = router.submit()
    for _ in range(allowed + 1):
        assert len(router.jobs()) == 1 and not request.ended
        router.lose("p")
        router.attach("p", "v1")
    assert not router.jobs() and "--max-worker-losses" in str(request.error)


def test_a_gap_after_the_worker_is_done_is_retried_and_then_an_error():
    router = Router(max_worker_losses=1, p="v1")
    request = router.submit()
    for _ in range(2):
        ((_, job),) = router.jobs()
        router.event("p", job, Outcome.DONE)
        router.wait(DELIVERY_TIMEOUT_S + 1)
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


def with_a_small_worker(role):
    """p1 and d1 hold 16,000 tokens, and the second worker of this role 160."""
    router = Router(p1="v1", d1="v1", **{f"{role}2": "v1"})
    router.attach(f"{role}2", "v1", pages=10)
    return router


@pytest.mark.parametrize(("role", "max_tokens"), [("p", 0), ("p", 5), ("d", 5)])
def test_a_request_that_fits_no_live_worker_holds_up_no_other(role, max_tokens):
    router = with_a_small_worker(role)
    router.lose(f"{role}1")
    large = router.submit([1] * 500, max_tokens)
    router.wait(WORKER_WAIT_S - 2)
    small = router.submit([1] * 100, max_tokens)
    assert [job.lease for _, job in router.jobs()] == [small.job.lease]
    router.wait(3)
    assert f"waited 180 s for a worker. No usable worker has room for its {500 + max_tokens} tokens" in str(large.error)
    assert not small.ended


def test_a_request_whose_worker_is_full_holds_up_none_that_fits_another():
    router = with_a_small_worker("p")
    for _ in range(WINDOW + 1):
        router.submit([1] * 500)
    router.submit()
    assert [name for name, _ in router.jobs()] == ["p1"] * WINDOW + ["p2"]


def test_requests_of_all_sizes_are_placed_oldest_first():
    router = with_a_small_worker("p")
    requests = [router.submit([1] * length) for length in (500, 3, 500, 161, 162, 3)]
    assert [job.lease for _, job in router.jobs()] == [request.job.lease for request in requests]


def test_a_request_waits_its_own_time_even_when_a_worker_of_a_new_size_comes():
    router = Router(p1="v1", p2="v1")
    router.lose("p1")
    router.lose("p2")
    old = router.submit([1] * 500)
    router.wait(100)
    young, small = router.submit([1] * 500), router.submit()
    router.attach("p2", "v1", pages=10)
    assert [job.lease for _, job in router.jobs()] == [small.job.lease]
    router.wait(WORKER_WAIT_S - 99)
    assert old.error and not young.ended
    router.wait(100)
    assert young.error and not small.ended


def test_time_behind_a_busy_worker_is_not_time_without_one():
    router = Router(p="v1")
    last = [router.submit() for _ in range(WINDOW + 1)][-1]
    router.wait(2 * WORKER_WAIT_S)
    router.lose("p")
    router.wait(WORKER_WAIT_S - 1)
    assert not last.ended


def test_placing_tries_one_request_of_each_size_however_many_wait(monkeypatch):
    router, tried = with_a_small_worker("p"), []
    router.lose("p1")
    for number in range(5000):
        router.submit([1] * (2 + number % 300))
    assert len(router.jobs()) == WINDOW
    candidates = router.dispatcher.fleet.prefill_candidates
    monkeypatch.setattr(
        router.dispatcher.fleet, "prefill_candidates", lambda *asked: tried.append(asked) or candidates(*asked)
    )
    router.wait(1)
    assert len(tried) == 2


def test_a_pause_of_the_router_counts_towards_no_deadline():
    router = Router(max_worker_losses=0, p="v1", d="v1")
    router.lose("d")
    requests = router.submit(), router.submit(max_tokens=5)
    ((_, job),) = router.jobs()
    router.event("p", job, Outcome.DONE)
    router.wait(3600, ticking=False)
    assert not any(request.ended for request in requests)


def test_a_worker_that_attaches_after_a_flush_hears_of_it_before_any_job():
    router = Router(p="v1")
    router.lose("p")
    router.submit()
    latest = [router.dispatcher.fleet.flush_cache() for _ in range(3)][-1]
    router.attach("p", "v1")
    router.dispatcher.place()
    assert [type(command) for _, command in router.sent] == [Control, Job] and router.sent[0][1] == latest


def test_no_attempt_of_a_request_on_its_last_chance_goes_on_without_its_turn():
    router = Router(max_worker_losses=2, p="v1", d="v1")
    router.submit(max_tokens=9, scored=False, n=2)
    router.start_decoding()  # one choice is now ahead, so each resumes in an attempt of its own
    router.lose("d")
    router.attach("d", "v1")
    (_, first), (_, second) = router.jobs()
    router.event("d", first, Outcome.RESERVED)
    router.lose("p")
    router.attach("p", "v1")
    router.jobs()
    router.event("d", second, Outcome.RESERVED)
    assert router.jobs() == []
