"""KV that has reached a rank above 0. It waits there, while the leader is told of it and decides where it goes."""

import itertools
from typing import NamedTuple

from common.protocol import wire
from common.protocol.messages import KvFrame
from splitfill._internal import group_pb2 as pb


class Held(NamedTuple):
    """Stands for a frame's bytes at the leader."""

    ticket: int
    nbytes: int


class Inbox:
    """A plan names every ticket once, to write its frame or to drop it."""

    def __init__(self) -> None:
        self.frames: dict[int, KvFrame] = {}
        self._tickets = itertools.count()
        self._unreported: list[pb.HeldFrame] = []

    def hold(self, frame: KvFrame) -> None:
        self.frames[ticket := next(self._tickets)] = frame
        header = wire.write_frame(frame._replace(data=memoryview(b"")))
        self._unreported.append(pb.HeldFrame(header=header, ticket=ticket, size=frame.data.nbytes))

    def report(self) -> list[pb.HeldFrame]:
        news, self._unreported = self._unreported, []
        return news


def read_held(message: pb.HeldFrame) -> KvFrame:
    return wire.read_frame(message.header)._replace(data=Held(message.ticket, message.size))
