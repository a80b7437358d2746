"""The production schedulers around the fake model. A step runs some time after its launch, and is read later still."""

from functools import partial
from itertools import product

import numpy as np

from common.cache.pages import NO_PAGE, PageAllocator, Shard
from common.cache.state import RECURRENT, WHOLE, LayerState, RecurrentState, StateLayout, TokenTensor
from common.protocol.messages import Fragment, KvFrame, not_finite
from decode_worker import plan as decode_plan
from decode_worker.inbox import Inbox, read_held
from decode_worker.pages import DecodePages
from decode_worker.plan import PENDING
from decode_worker.reservation import ModelTraits
from decode_worker.scheduler import DecodeScheduler, RankPool
from decode_worker.speculation import Speculation
from prefill_worker.plan import PlanCodec
from prefill_worker.prompt import StepLimits
from prefill_worker.runner import readouts_of
from prefill_worker.scheduler import PrefillScheduler
from prefill_worker.snapshots import Snapshots
from tests.simulation import model
from tests.simulation.shell import Worker

GARBAGE = -1
# What a canvas leaves in its slots, or a step that computes NaN.
NOISE = -2
# The model has layers that see everything, and may have one that keeps a copy of its last few values.
WINDOW = 5
# It may also have a recurrent layer, each of whose heads keeps a digest of all values so far.
HEADS = 3


class ProcessDiedError(Exception):
    pass


class Pool(PageAllocator):
    """Pages with contents, each a value and the era that wrote it. Freeing one wipes it, so any later use shows."""

    def __init__(self, total, page_tokens):
        super().__init__(total, page_tokens)
        self.contents = [[GARBAGE] * page_tokens for _ in range(total)]

    def release(self, pages):
        pages = list(pages)
        super().release(pages)
        for page in pages:
            if not self.references(page):
                self.contents[page] = [GARBAGE] * self.page_tokens

    def read(self, era, pages, stop, start=0):
        assert all(page >= 0 for page in pages[start // self.page_tokens :]), (
            "a step read a page that has left its window"
        )
        values = [value for page in pages for value in self.contents[page]][start:stop]
        assert len(values) == stop - start and GARBAGE not in values, "a step read KV that is not there"
        assert all(written == era for _, written in values), (
            "a step read KV from the other side of a flush, or of other weights"
        )
        return [value for value, _ in values]

    def write(self, era, pages, position, value):
        page = pages[position // self.page_tokens]
        assert page >= 0 and self.references(page), "a step wrote to a free page"
        self.contents[page][position % self.page_tokens] = value, era

    def extend(self, era, pages, job, tokens, start):
        """Checks the KV of the tokens before `start`, and stores that of the others."""
        values = model.digests(job, tokens)
        assert self.read(era, pages, start) == values[:start], "a step read the KV of something else"
        for position in range(start, len(tokens)):
            self.write(era, pages, position, values[position])
        return values

    def check_state(self, era, page, values):
        assert self.read(era, [page], HEADS) == [model.state(values)] * HEADS, "a step read another state"

    def write_state(self, era, page, values):
        for head in range(HEADS):
            self.write(era, [page], head, model.state(values))

    def copy(self, copies):
        for source, target, _ in copies:
            assert self.references(source) and self.references(target), "a step copied a free page"
            self.contents[target] = list(self.contents[source])


class PrefillGroup(Worker):
    def __init__(self, world, address, weights):
        random = world.random
        self.ranks = random.choice([1, 2, 3, 8])
        page_tokens = self.ranks * random.choice([1, 2, 4])
        super().__init__(world, address, Pool(-(-world.pool_tokens // page_tokens), page_tokens), weights)
        rows = random.choice([1, 3, 8, 20, 100])
        limits = StepLimits(rows, random.choice([None, 50]), chunked=random.random() < 0.8)
        self.states = Pool(random.choice([4, 5, 40]), HEADS) if world.traits.layout.recurrent_heads else None
        snapshots = Snapshots(self.states, world.caching) if self.states else None
        first_shipped = world.traits.layout.first_shipped
        self.adopt(
            PrefillScheduler(self.pool, limits, self.emit, self.congested, world.caching, snapshots, first_shipped)
        )
        self.codecs = PlanCodec(), PlanCodec()

    def execute(self, plan):
        plan, faults = self.codecs[1].read(self.codecs[0].write(plan)), []
        self.pool.copy(plan.copies)
        for job, start, stop, pages, cached, state in plan.chunks:
            tokens, era = job.tokens[:stop].tolist(), self.eras[job.lease]
            if model.DEADLY_TOKEN in tokens:
                raise ProcessDiedError
            if cached:
                assert model.NAN_TOKEN not in tokens, "a NaN entered the cache"
            values = self.pool.extend(era, pages, job, tokens, stop if cached else start)
            self.world.counts["cached rows" if cached else "computed rows"] += stop - start
            if self.states and not cached:
                assert (state.source == NO_PAGE) == (start == 0)
                if start:
                    self.states.check_state(era, state.source, values[:start])
                    self.world.counts["states from snapshots"] += state.source != state.target
                self.states.write_state(era, state.target, values)
            if self.states and job.ships_kv and stop == job.rows:
                self.states.check_state(era, state.target, values)
            if model.NAN_TOKEN in tokens:
                faults.append(not_finite(job.lease, stop))
                continue
            for rank in range(self.ranks):
                for item in self._share(job, Shard(rank, self.ranks), start, values):
                    self.world.ship(self, job.destination if isinstance(item, Fragment) else job.kv_destination, item)
        return faults

    def _share(self, job, shard, start, values):
        own = shard.own(start, len(values))
        for readout in readouts_of(job, own, own):
            if not readout.draws:
                rows = [(values[row], int(job.tokens[row + 1])) for row in readout.rows]
            elif self.world.traits.prefill_tokens:
                rows = model.continue_from(job, values, readout.choice, 1)
            else:
                continue
            columns = readout.scoring.columns
            yield Fragment(
                job.lease, readout.choice, readout.positions, columns, model.records(columns, rows, self.mark(job))
            )
        if job.ships_kv:  # a rank without rows ships an empty frame
            layout = self.world.traits.layout
            for index, stack in enumerate(layout.stacks):
                if stack.window == RECURRENT:
                    heads = shard.own(0, HEADS if len(values) == job.rows else 0)
                    yield KvFrame(job.lease, heads, range(1), np.full(len(heads), model.state(values), np.int32), index)
                    continue
                first = layout.shipped(stack, len(job.tokens), job.kv_held).start
                shipped = own[len(range(own.start, first, own.step)) :]
                data = np.repeat([values[at] for at in shipped], stack.words).astype(np.int32)
                for layer in range(len(stack.layers)):
                    yield KvFrame(job.lease, shipped, range(layer, layer + 1), data, index)


class DecodeWorker(Worker):
    def __init__(self, world, address, weights):
        page_tokens, count = world.random.choice([1, 3, 4, 16]), world.random.choice([1, 1, 2, 3, 8])
        self.ranks = [DecodeRank(world, number, page_tokens) for number in range(count)]
        super().__init__(world, address, self.ranks[0].pool, weights)
        self.states = self.ranks[0].states
        pools = [
            RankPool(DecodePages(world.traits.layout, rank.pools), f"{address}/{number}" if number else "")
            for number, rank in enumerate(self.ranks)
        ]
        may_draft = not (world.traits.block_tokens or self.states) and world.random.random() < 0.8
        self.speculation = Speculation(world.random.choice([6, 100, 1000])) if may_draft else None
        self.adopt(DecodeScheduler(pools, world.traits, self.emit, self.congested, world.caching, self.speculation))

    def admitted(self, job, cached_tokens):
        super().admitted(job, cached_tokens)
        self.world.counts["tokens that decode had"] += cached_tokens
        self.world.counts["prompts that decode had whole"] += cached_tokens == len(job.tokens)
        self.world.counts["attempts inside a block"] += self.world.traits.final_kv(job, len(job.tokens)) < len(
            job.tokens
        )

    def receive(self, item, number):
        if not number:
            self.scheduler.receive(item)
            self.wake()
        elif number < len(self.ranks):  # or it was meant for an earlier group at this address
            self.ranks[number].inbox.hold(item)
            self.ranks[number].unheard += self.ranks[number].inbox.report()

    def actions(self):
        """The leader hears of a rank's frames some time after they have come."""
        return [partial(self._hear, number) for number, rank in enumerate(self.ranks) if rank.unheard]

    def _hear(self, number):
        self.scheduler.receive(read_held(self.ranks[number].unheard.pop(0)), number)
        self.wake()

    def execute(self, step):
        self.world.counts["ranks without rows"] += any(step.batch_sizes) and not all(step.batch_sizes)
        self.world.counts["frames that a rank dropped"] += sum(len(plan.dropped) for plan in step.plans.values())
        fragments = [fragment for rank in self.ranks for fragment in rank.execute(step, self.eras, self.mark)]
        self.world.random.shuffle(fragments)
        return fragments

    def check_empty(self):
        assert not any(rank.inbox.frames or any(pool.used for pool in rank.pools.values()) for rank in self.ranks)


class DecodeRank:
    def __init__(self, world, number, page_tokens):
        self.world, self.number, layout = world, number, world.traits.layout
        pages = -(-(world.pool_tokens + world.traits.block_tokens) // page_tokens)
        self.pool = Pool(pages + world.random.choice([0, number]), page_tokens)
        window_pages = layout.most_pages(WINDOW, page_tokens) * world.random.choice([1, 2, 50])
        self.pools = {WHOLE: self.pool} | {window: Pool(window_pages, page_tokens) for window in layout.windows[1:]}
        self.states = Pool(world.random.choice([4, 40]), HEADS) if layout.recurrent_heads else None
        self.pools |= {RECURRENT: self.states} if self.states else {}
        self.inbox, self.unheard, self.drawn = Inbox(), [], {}
        self.not_finite = set()  # leases
        self.codecs = decode_plan.PlanCodec(number), decode_plan.PlanCodec(number, self.inbox)

    def execute(self, group, eras, mark):
        group = self.codecs[1].read(self.codecs[0].write(group)) if self.number else group
        step = group.plans.get(self.number, decode_plan.Plan())
        rows = sum(1 if self.world.traits.block_tokens else len(each.positions) for each in step.continuations)
        assert rows == group.batch_sizes[self.number]
        self.pool.copy(step.copies)
        self.world.counts["cached pages that decode copied"] += len(step.copies)
        for frame, pages in step.arrivals:
            stack = self.world.traits.layout.stacks[frame.stack]
            for position, value in zip(frame.positions, frame.data[:: stack.words].tolist(), strict=True):
                self.pools[stack.window].write(eras[frame.lease], pages, position, value)
        for copy in (copy for each in step.continuations for copy in each.copies):
            self.pools[copy.window].copy([copy])
        results = [
            result
            for each in step.continuations
            for at, row in enumerate(self._rows(each))
            if isinstance(result := self._continue(row, eras[each.job.lease], mark(each.job), at > 0), Fragment)
            or not at
        ]
        if any(group.batch_sizes):
            yielded = [each for each in results if isinstance(each, Fragment) and each.positions]
            self.drawn = {(each.lease, each.choice): int(each.records["token_ids"][-1]) for each in yielded}
        return results

    def _rows(self, continuation):
        if self.world.traits.block_tokens:
            return [continuation]
        return [continuation._replace(positions=range(at, at + 1)) for at in continuation.positions]

    def _continue(self, continuation, era, mark, is_draft):
        (job, choice, positions, log, pages, _), traits = continuation, self.world.traits
        paged = [(self.pools[window], pages[window]) for window in traits.layout.windows]
        if job.lease in self.not_finite or (not is_draft and self.world.overflows(job)):
            self.not_finite.add(job.lease)
            for (pool, table), position in product(paged, positions):
                pool.write(era, table, position, NOISE)
            return not_finite(job.lease, positions.stop)._replace(choice=choice)
        tokens = [self.drawn[job.lease, choice] if token == PENDING else token for token in log[: positions.stop]]
        # A block is run again from its start, and the canvas then lies over the next one, or over the same.
        start, canvas_start = (self._block_start(job, at) for at in (positions.start, positions.stop))
        values = self.pool.extend(era, pages[WHOLE], job, tokens, start)
        if self.states:
            self.states.check_state(era, *pages[RECURRENT], values[:start])
            self.states.write_state(era, *pages[RECURRENT], values)
        if WINDOW in pages:
            for position in range(start, positions.stop):
                self.pools[WINDOW].write(era, pages[WINDOW], position, values[position])
            first = max(0, start + 1 - WINDOW)
            assert self.pools[WINDOW].read(era, pages[WINDOW], positions.stop, first) == values[first:]
        canvas = range(canvas_start, canvas_start + traits.block_tokens)
        for (pool, table), position in product(paged, canvas):
            pool.write(era, table, position, NOISE)
        count = self.world.random.choice([0, 0, canvas.stop - positions.stop]) if canvas else 1
        self.world.counts["steps without a token"] += not count
        columns, produced = job.output_scoring.columns, range(positions.stop, positions.stop + count)
        records = model.records(columns, model.continue_from(job, values, choice, count), mark)
        return Fragment(job.lease, choice, produced, columns, records)

    def _block_start(self, job, position):
        return position - (position - job.prompt_length) % (self.world.traits.block_tokens or 1)


def traits(blocks, windowed, recurrent):
    tensors, block_tokens = (TokenTensor("kv", (4,), "float32"),), 3 if blocks else 0
    layers = [LayerState(tensors)] * model.LAYERS + [LayerState(tensors, WINDOW)] * windowed
    layout = StateLayout(layers, block_tokens, [RecurrentState(HEADS, 1)] * (recurrent and not blocks))
    return ModelTraits(layout, prefill_tokens=0 if blocks else 1, block_tokens=block_tokens)
