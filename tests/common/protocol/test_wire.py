import contextlib

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from common.cache.state import WHOLE, LayerState, StateLayout, TokenTensor
from common.protocol import wire
from common.protocol.assembly import Assembler
from common.protocol.jobs import Job, Lease
from common.protocol.masks import masks_of, with_masks, without_masks
from common.protocol.messages import FRAME_BYTES, Fragment, KvFrame, ProtocolError
from common.protocol.records import Columns
from decode_worker.pages import PageTables
from decode_worker.reservation import ModelTraits, Reservation
from prefill_worker.kv_export import frames_of
from splitfill._internal import cluster_pb2 as pb

UINT32 = st.one_of(st.integers(0, 12), st.integers(0, 2**32 - 1))
POSITIONS = st.builds(pb.Positions, start=UINT32, stride=UINT32, count=UINT32)
COLUMNS = st.builds(Columns, st.booleans(), st.booleans(), st.booleans(), st.integers(0, 4), st.integers(0, 3))
JOB = Job(Lease("r", 0), np.arange(10, dtype=np.int32), 10, (0,))


@st.composite
def fragments(draw):
    columns = draw(st.one_of(st.just(Columns(True)), COLUMNS))
    start, stride, count = draw(st.integers(0, 9)), draw(st.integers(1, 8)), draw(st.integers(0, 5))
    words = columns.without_mask.dtype
    records = np.frombuffer(draw(st.binary(min_size=count * words.itemsize, max_size=count * words.itemsize)), words)
    if columns.mask:
        records = with_masks(records, columns, [draw(st.binary(max_size=8)) for _ in range(count)])
    positions = range(start, start + stride * count, stride)
    lease, version = Lease(draw(st.sampled_from("rs")), draw(st.integers(0, 1))), draw(st.sampled_from(["", "v2"]))
    return Fragment(lease, draw(st.integers(-1, 3)), positions, columns, records, version)


def words_of(fragment):
    return without_masks(fragment.records, fragment.columns).tobytes()


def assemble(table):
    """Whatever it is given, it gives fragments that are whole, or raises ProtocolError."""
    with contextlib.suppress(ProtocolError):
        read = wire.read_fragments(table)
        assert sum(len(words_of(fragment)) for fragment in read) == len(table.records)
        for fragment in read:
            assert len(fragment.records) == len(fragment.positions)
            assembler = Assembler(range(40), fragment.columns)
            assembler.write(fragment)
            assert len(assembler.release()) <= len(fragment.positions)


@given(st.lists(fragments(), max_size=6))
def test_fragments_survive_the_wire_in_one_table_for_each_kind(sent):
    def by_kind(fragments):
        in_order = sorted(fragments, key=lambda each: (each.columns, each.version))
        return [each._replace(records=(words_of(each), masks_of(each.records))) for each in in_order]

    tables = [pb.Fragments.FromString(table.SerializeToString()) for table in wire.write_fragments(sent)]
    assert by_kind(each for table in tables for each in wire.read_fragments(table)) == by_kind(sent)
    assert len(tables) == len({(each.columns, each.version) for each in sent})


@settings(max_examples=400)
@given(fragments(), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=3), st.integers(0, 3))
def test_damaged_bytes_get_an_error_and_not_a_crash(fragment, damage, cut):
    data = bytearray(wire.write_fragments([fragment, fragment])[0].SerializeToString())
    for at, byte in damage:
        data[at % len(data)] = byte
    with contextlib.suppress(DecodeError):
        assemble(pb.Fragments.FromString(bytes(data[: len(data) - cut])))


@given(POSITIONS, st.builds(pb.Columns, logprob=st.booleans(), top_k=UINT32, named=UINT32), st.binary(max_size=48))
def test_absurd_fields_get_an_error_and_not_a_crash(positions, columns, records):
    address = {"starts": [positions.start], "strides": [positions.stride], "counts": [positions.count]}
    assemble(pb.Fragments(requests=["r"], attempts=[0], choices=[0], **address, columns=columns, records=records))


@given(POSITIONS, UINT32, UINT32, UINT32, st.integers(0, 12))
def test_a_kv_frame_is_taken_only_if_it_fits_the_reservation(positions, stack, first_layer, layer_count, slots):
    tensors, data = (TokenTensor("kv", (4,), "float32"),), bytes(16 * slots)
    traits = ModelTraits(StateLayout([LayerState(tensors)] * 2 + [LayerState(tensors, window=4)] * 2))
    message = pb.KvFrame(positions=positions, stack=stack, first_layer=first_layer, layer_count=layer_count, data=data)
    with contextlib.suppress(ProtocolError):
        frame = wire.read_frame(message)
        if Reservation(JOB, PageTables({WHOLE: (0,), 4: (0,)}), 0, traits).take_frame(frame):
            assert [0, 7][stack] <= frame.positions[0] <= frame.positions[-1] < 10 and frame.layers[-1] < 2
            assert slots == len(frame.positions) * len(frame.layers)


def test_frames_stay_small_even_when_one_token_is_larger():
    words = np.arange(3 * 5 * 100_000, dtype=np.int32).reshape(3, 5, 100_000)
    rebuilt = np.zeros_like(words)
    for sent in frames_of(KvFrame(JOB.lease, range(1, 7, 2), range(5), None), words):
        frame = wire.read_frame(wire.write_frame(sent))
        assert frame.data.nbytes <= FRAME_BYTES
        (position,) = frame.positions
        rebuilt[position // 2, frame.layers] = frame.data.view(np.int32).reshape(len(frame.layers), -1)
    np.testing.assert_array_equal(rebuilt, words)


@pytest.mark.parametrize("field", ["requests", "attempts", "choices", "starts", "strides", "counts"])
def test_a_table_with_a_short_field_is_refused(field):
    fragment = Fragment(JOB.lease, 0, range(10, 11), Columns(), np.zeros(1, Columns().dtype))
    (table,) = wire.write_fragments([fragment, fragment])
    getattr(table, field).pop()
    with pytest.raises(ProtocolError, match="differ in length"):
        wire.read_fragments(table)
