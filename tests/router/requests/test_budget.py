import asyncio
import random
import threading
from contextlib import closing

import pytest

from router import work
from router.api.http.sglang import Sglang, SglangRequest
from router.budget import Budget, default_bytes
from router.requests.model import ServedModel
from router.requests.query import Prompt, Query
from router.requests.validation import prepare
from splitfill import OverloadedError, Sampling, ScoreOptions
from tests.support.clusters import run_async

MIB = 1 << 20


@pytest.mark.parametrize("seed", range(20))
def test_claims_that_grow_while_they_hold_all_end_and_only_one_is_past_the_limit(seed):
    budget, draw, claims = Budget(16 * MIB, 1000), random.Random(seed), []

    async def request():
        with closing(budget.claim()) as claim:
            claims.append(claim)
            for _ in range(4):
                await claim.reserve(size := int(2 ** draw.uniform(10, 25)))
                assert claim.size == size and budget.used_bytes == sum(each.size for each in claims)
                assert budget.used_bytes - max(each.size for each in claims) <= budget.limit_bytes
                for _ in range(draw.randrange(4)):
                    await asyncio.sleep(0)

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(100)]
        for task in draw.sample(tasks, 30):
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(tasks)
        return [task.result() for task in tasks if not task.cancelled()]

    assert len(run_async(main(), 20)) >= 70
    assert (budget.used_bytes, budget.waiting) == (0, 0)


def test_large_claims_leave_room_for_small_ones_and_what_cannot_wait_is_refused():
    async def main():
        budget = Budget(16 * MIB, 1)
        fits, exempt, waits, small = (budget.claim() for _ in range(4))
        await fits.reserve(8 * MIB)
        await exempt.reserve(100 * MIB)
        waiting = asyncio.create_task(waits.reserve(2 * MIB))
        await asyncio.sleep(0)
        await small.reserve(MIB)
        with pytest.raises(OverloadedError, match="--memory-budget-mib"):
            small.spend(9 * MIB)
        assert not waiting.done()
        exempt.close()
        await waiting

    run_async(main(), 20)


def test_abandoned_work_stops_and_is_charged_until_it_has():
    budget, begun, go_on, steps = Budget(16 * MIB, 1), threading.Event(), threading.Event(), []

    def long_work():
        for step in range(10):
            work.spend(1000)
            steps.append(step)
            begun.set()
            go_on.wait(20)

    async def main():
        with closing(budget.claim()) as claim:
            task = asyncio.create_task(work.run(claim, MIB, long_work))
            await asyncio.to_thread(begun.wait, 20)
            task.cancel()
        held = budget.used_bytes
        go_on.set()
        await asyncio.wait([claim.thread])
        return held

    assert (run_async(main()), budget.used_bytes, steps) == (1000, 0, [0])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "4000"}),
        ("4:memory:/not/mounted", {"memory/memory.limit_in_bytes": "4000"}),
    ],
)
def test_the_default_is_a_quarter_of_a_containers_limit(tmp_path, line, files):
    assert default_bytes(tmp_path) > 1000
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_bytes(tmp_path) == 1000


@pytest.mark.parametrize("dialect", ["one query", "SGLang"])
def test_shared_settings_are_held_and_charged_once(dialect):
    model, ids, prompts = ServedModel("m", 50_000, 64, {}, None), list(range(4000)), [[1, 2]] * 512
    shared = {"logit_bias": dict.fromkeys(range(49_000), 1.0), "stop_token_ids": ids}
    scores = ScoreOptions(named_ids=ids)
    queries = [Query(list(map(Prompt, prompts)), Sampling(max_tokens=1, **shared), scores, scores)]
    if dialect == "SGLang":
        options = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": ids}
        body = SglangRequest(input_ids=prompts, sampling_params={"max_new_tokens": 1, **shared}, **options)
        queries = Sglang(body, model).queries
    claim = Budget(64 * MIB, 1).claim()
    jobs = [each.job for each in run_async(work.run(claim, MIB, lambda: prepare(queries, model, None, "name", 0)))]
    settings = [
        (job.sampling.logit_bias, job.sampling.stop_ids, job.prompt_scoring.named_ids, job.output_scoring.named_ids)
        for job in jobs
    ]
    assert len(jobs) == 512 and len({id(each) for four in settings for each in four}) == 3
    assert 4 * MIB < claim.spent < 8 * MIB
