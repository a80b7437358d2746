"""KV through a staging buffer, with this process's memory in place of CUDA IPC."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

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
from prefill_worker import kv_export, shipping
from splitfill import Sampling, ScoreOptions
from splitfill._internal.cluster_pb2_grpc import add_IntakeServicer_to_server
from tests.support import oracle
from tests.support.clusters import Services, in_process, run_async, wait_until

BUFFER_BYTES = 4096


@pytest.fixture
def machine(monkeypatch):
    """What was exported, copied and left mapped. Copies wait for `go`."""
    seen = SimpleNamespace(exported=[], copied=[], mapped=set(), go=threading.Event())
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


def generate_and_check(model, **flags):
    """Returns the bytes of KV that decode needed."""
    prompts = [oracle.random_prompt(length, 4) for length in (1, 33, 150, 90)]
    with in_process(model, cp=2, chunk_tokens=64, overlap=True, **flags) as cluster:
        sampling = Sampling(max_tokens=4, ignore_eos=True)
        for generation in cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions(top_k=2)):
            oracle.assert_generation_matches(generation, model)
    return sum(map(len, prompts)) * 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, their size, float32


@pytest.mark.parametrize("held_bytes", [0, staging.HELD_BYTES])
def test_all_kv_moves_through_staging(tiny, machine, monkeypatch, held_bytes):
    monkeypatch.setattr(staging, "HELD_BYTES", held_bytes)
    assert generate_and_check(tiny("llama")) == sum(machine.copied)
    wait_until(lambda: not machine.mapped)


def test_what_a_full_buffer_cannot_take_moves_as_bytes(tiny, machine, monkeypatch):
    monkeypatch.setattr(Limits, "chunk_tokens", 4)
    monkeypatch.setattr(kv_export, "PIECE_BYTES", 2048)
    assert generate_and_check(tiny("llama")) > sum(machine.copied) > 0


@pytest.mark.parametrize("obstacle", ["flag", "cannot export", "cannot map", "other memory"])
def test_kv_falls_back_to_grpc(tiny, machine, monkeypatch, obstacle):
    def refuse(*_):
        raise OSError("refused")

    export = Device.ipc.export
    if obstacle == "other memory":
        monkeypatch.setattr(Device.ipc, "export", lambda tensor: export(torch.zeros_like(tensor)))
    elif obstacle != "flag":
        monkeypatch.setattr(Device.ipc, obstacle.removeprefix("cannot "), refuse)
    generate_and_check(tiny("llama"), kv_transport="grpc" if obstacle == "flag" else "auto")
    assert not machine.copied and not machine.mapped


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
