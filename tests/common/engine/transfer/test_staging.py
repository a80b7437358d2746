"""KV through a staging buffer, with this process's memory in place of CUDA IPC."""

import asyncio
import contextlib
import re
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.engine.backends.backend import Limits
from common.engine.backends.device import Device
from common.engine.transfer import staging
from common.engine.transfer.staging import Regions, StagingBuffer, StagingReader
from common.net.intake import Intake
from common.net.links import listening, new_server
from common.protocol.jobs import Lease
from common.protocol.messages import KvFrame, Outcome, Staged
from decode_worker.rank import DecodeRank
from prefill_worker import kv_export, shipping, sizing
from splitfill import Sampling, ScoreOptions
from splitfill._internal.cluster_pb2_grpc import add_IntakeServicer_to_server
from tests.support import oracle
from tests.support.clusters import Services, in_process, run_async, wait_until

BUFFER_BYTES = 4096
# Layers, K and V, heads, their size, float32.
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


@pytest.fixture
def machine(monkeypatch):
    """What was exported, copied and left mapped. A copy waits for `go`, and for `latency`."""
    seen = SimpleNamespace(exported=[], copied=[], mapped=set(), go=threading.Event(), latency=int)
    seen.go.set()

    class Mapping:
        def __init__(self, handle):
            self.tensor = seen.exported[int(handle)]
            self.nbytes = self.tensor.nbytes
            seen.mapped.add(self)

        def copy_to(self, target, offset):
            if offset:
                seen.copied.append(target.nbytes)
                assert seen.go.wait(30)
                seen.latency(offset)
            target.copy_(self.tensor[offset : offset + len(target)])

        def close(self):
            seen.mapped.remove(self)

    def export(tensor):
        seen.exported.append(tensor)
        return b"%d" % (len(seen.exported) - 1)

    monkeypatch.setattr(Device, "ipc", SimpleNamespace(export=export, map=Mapping))
    return seen


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40))))
def test_regions_never_overlap_and_are_refused_only_without_a_gap(moves):
    regions, held, used = Regions(10, 110), [], bytearray(b"x" * 10 + b"." * 100)
    for takes, size in moves:
        if held and not takes:
            start, size = held.pop(size % len(held))
            regions.release(start, size)
            used[start : start + size] = b"." * size
        elif (start := regions.take(size)) is None:
            assert b"." * size not in used
        else:
            assert used[start : start + size] == b"." * size
            used[start : start + size] = b"x" * size
            held.append((start, size))


def generate_and_check(model, machine, **flags):
    """Returns the bytes of KV that decode needed, and those that are counted as sent by gRPC."""
    prompts = [oracle.random_prompt(length, 4) for length in (1, 33, 150, 90)]
    with in_process(model, cp=2, chunk_tokens=64, overlap=True, **flags) as cluster:
        sampling = Sampling(max_tokens=4, ignore_eos=True)
        for generation in cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions(top_k=2)):
            oracle.assert_generation_matches(generation, model)
        needed = sum(map(len, prompts)) * TOKEN_BYTES
        return needed, grpc_bytes(cluster, machine, needed)


def grpc_bytes(cluster, machine, needed):
    """From /metrics, once it accounts for all that was not copied."""

    def counted():
        return float(
            re.search(r"(?m)^splitfill_worker_kv_grpc_bytes_total\S* (.*)", cluster.http.get("/metrics").text)[1]
        )

    wait_until(lambda: counted() + sum(machine.copied) == needed)
    return counted()


@pytest.mark.parametrize(("held_bytes", "on_the_host"), [(staging.HELD_BYTES, False), (2048, False), (0, True)])
def test_all_kv_moves_through_staging(tiny, machine, monkeypatch, held_bytes, on_the_host):
    """A delivery larger than decode's room waits for the steps that make more."""
    monkeypatch.setattr(staging, "HELD_BYTES", held_bytes)
    monkeypatch.setattr(staging, "PATIENCE_S", 0.1 if on_the_host else 60)
    monkeypatch.setattr(kv_export, "PIECE_BYTES", 2048)
    kinds, write = set(), DecodeRank._write
    monkeypatch.setattr(DecodeRank, "_write", lambda rank, each: kinds.add(type(each.frame.data)) or write(rank, each))
    assert generate_and_check(tiny("llama"), machine) == (sum(machine.copied), 0)
    assert kinds == {np.ndarray if on_the_host else torch.Tensor}
    wait_until(lambda: not machine.mapped)


@pytest.mark.parametrize(("steps", "by_grpc"), [(sizing.STAGED_STEPS, 0), (2, 2)])
def test_a_copy_that_is_slower_than_a_launch_and_faster_than_a_step(tiny, machine, monkeypatch, steps, by_grpc):
    launched, staged, chunks, chunk_bytes = [], {}, 6, 64 * TOKEN_BYTES
    take, release, copy_out = StagingBuffer.take, StagingBuffer.release, kv_export.KvExporter.copy_out

    def note_take(buffer, nbytes):
        if region := take(buffer, nbytes):
            staged[region.offset] = len(launched)
        return region

    def note_release(buffer, region):
        release(buffer, region)
        del staged[region.offset]

    def slow_step(exporter, chunk):
        step, frames = len(launched), copy_out(exporter, chunk)
        launched.append(step)
        return lambda: wait_until(lambda: min([step, *staged.values()]) == step) and frames()

    machine.latency = lambda offset: wait_until(lambda: len(launched) >= min(staged[offset] + 3, chunks))
    monkeypatch.setattr(Limits, "chunk_tokens", 64)
    monkeypatch.setattr(sizing, "STAGED_STEPS", steps)
    monkeypatch.setattr(StagingBuffer, "take", note_take)
    monkeypatch.setattr(StagingBuffer, "release", note_release)
    monkeypatch.setattr(kv_export.KvExporter, "copy_out", slow_step)
    with in_process(tiny("llama"), overlap=True) as cluster:
        cluster.client.generate(oracle.random_prompt(64 * chunks, 0), Sampling(max_tokens=2, ignore_eos=True))
        assert sum(machine.copied) == (chunks - by_grpc) * chunk_bytes
        assert grpc_bytes(cluster, machine, chunks * chunk_bytes) == by_grpc * chunk_bytes


def test_what_a_full_buffer_cannot_take_moves_as_bytes(tiny, machine, monkeypatch):
    monkeypatch.setattr(Limits, "chunk_tokens", 4)
    monkeypatch.setattr(kv_export, "PIECE_BYTES", 2048)
    needed, by_grpc = generate_and_check(tiny("llama"), machine)
    assert 0 < by_grpc == needed - sum(machine.copied) < needed


@pytest.mark.parametrize("obstacle", ["flag", "cannot export", "cannot map", "other memory"])
def test_kv_falls_back_to_grpc(tiny, machine, monkeypatch, obstacle):
    def refuse(*_):
        raise OSError("refused")

    export = Device.ipc.export
    if obstacle == "other memory":
        monkeypatch.setattr(Device.ipc, "export", lambda tensor: export(torch.zeros_like(tensor)))
    elif obstacle != "flag":
        monkeypatch.setattr(Device.ipc, obstacle.removeprefix("cannot "), refuse)
    needed, by_grpc = generate_and_check(tiny("llama"), machine, kv_transport="grpc" if obstacle == "flag" else "auto")
    assert by_grpc == needed and not machine.copied and not machine.mapped


def test_a_copy_that_fails_takes_none_of_the_receivers_room(machine, monkeypatch):
    monkeypatch.setattr(staging, "HELD_BYTES", BUFFER_BYTES)
    monkeypatch.setattr(staging, "PATIENCE_S", 0)
    device = Device()
    buffer, reader = StagingBuffer(device, device.ipc, BUFFER_BYTES), StagingReader(device, device.ipc)
    memory, region = asyncio.run(reader.map(buffer.offer)), buffer.take(BUFFER_BYTES)
    machine.latency = mock.Mock(side_effect=[torch.OutOfMemoryError, None, None])
    with pytest.raises(torch.OutOfMemoryError):
        asyncio.run(reader.fetch(memory, region))
    copies = [asyncio.run(reader.fetch(memory, region)) for _ in range(2)]
    assert list(map(type, copies)) == [torch.Tensor, np.ndarray]


@pytest.fixture
def link(machine):
    """A sender and a receiver, with nothing else around them."""
    device, serving = Device(), contextlib.AsyncExitStack()
    ends = SimpleNamespace(buffer=StagingBuffer(device, device.ipc, BUFFER_BYTES), received=[], failed=[])
    ends.shipper, ends.stop_receiver = shipping.Shipper(lambda: None), lambda: run_async(serving.aclose())

    async def listen():
        server = new_server()
        intake = Intake(
            ends.received.append, lambda lease, _: ends.failed.append(lease), StagingReader(device, device.ipc)
        )
        add_IntakeServicer_to_server(intake, server)
        await serving.enter_async_context(listening(server, address))

    async def on_loop(work, *arguments):
        work(*arguments)
        await asyncio.sleep(0)

    def ship(request, region):
        run_async(on_loop(ends.shipper.ship, address, KvFrame(Lease(request, 0), range(4), range(2), region)))

    with Services() as services:
        address, ends.ship = services.address(), ship
        run_async(listen())
        yield ends
        machine.go.set()
        run_async(on_loop(ends.shipper.close))
        ends.stop_receiver()


def test_a_region_is_reused_only_after_its_receipt(machine, link):
    machine.go.clear()
    link.buffer.words(region := link.buffer.take(BUFFER_BYTES)).fill_(7)
    link.ship("a", region)
    wait_until(lambda: machine.copied)
    assert link.buffer.take(16) is None and not link.received
    machine.go.set()
    link.buffer.words(wait_until(lambda: link.buffer.take(BUFFER_BYTES))).fill_(8)
    assert (np.asarray(link.received[0].data).view(np.int32) == 7).all()


def test_an_unacknowledged_region_is_reported_and_comes_back_only_later(machine, link, monkeypatch):
    monkeypatch.setattr(shipping, "QUARANTINE_S", 1.0)
    machine.go.clear()
    link.ship("a", link.buffer.take(BUFFER_BYTES))
    wait_until(lambda: machine.copied)
    link.stop_receiver()
    (fault,) = wait_until(lambda: link.shipper.faults)
    assert (fault.lease.request, fault.outcome) == ("a", Outcome.UNDELIVERED)
    assert link.buffer.take(16) is None
    assert machine.mapped  # while a copy still reads it
    machine.go.set()
    wait_until(lambda: link.buffer.take(BUFFER_BYTES) and not machine.mapped)
    assert not link.received


def test_a_region_outside_the_buffer_fails_its_own_lease_only(machine, link, monkeypatch):
    monkeypatch.setattr(link.buffer, "release", lambda _: None)
    for request, (offset, size) in {"long": (512, BUFFER_BYTES), "far": (2**63, 64), "empty": (512, 0)}.items():
        link.ship(request, Staged(offset, size, link.buffer))
    link.ship("sound", link.buffer.take(64))
    assert [frame.lease.request for frame in wait_until(lambda: link.received)] == ["sound"]
    assert [lease.request for lease in link.failed] == ["long", "far", "empty"]
    assert machine.copied == [64]
