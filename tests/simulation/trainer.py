"""A trainer that updates, pauses and aborts through any router, without waiting for its last call to return."""

from common.protocol.ledger import ADAPTER, KEEP, PAUSE, RECOMPUTE, WAIT, WEIGHTS, Abort, Entry


class Trainer:
    def __init__(self, world):
        self.world, self.clock = world, 0

    def act(self, dispatcher):
        chance, ledger = self.world.random, dispatcher.fleet.ledger
        kind = chance.choice(["weights"] * 4 + ["pause"] * 3 + ["adapter"] * 3 + ["unload", "resume", "abort"])
        self.clock += 1
        name = chance.choice("ab")
        if kind == "weights":  # earlier weights may come back, or stay under a new name
            if chance.random() < 0.4:
                self._write(dispatcher, Entry(PAUSE, 0, KEEP))
            digest = chance.choice("xyz")
            self._write(dispatcher, Entry(WEIGHTS, 0, digest, f"{digest}#{self.clock}", keeps_kv=ledger.pause == KEEP))
        elif kind == "pause":
            self._write(dispatcher, Entry(PAUSE, 0, chance.choice([KEEP, KEEP, RECOMPUTE, WAIT])))
        elif kind == "resume":
            self._write(dispatcher, Entry(PAUSE))
        elif kind == "abort":
            dispatcher.hear_abort(abort := Abort(str(self.clock)))
            for peer in dispatcher.fleet.members:
                peer.tell(abort)
        else:
            self._write(dispatcher, Entry(ADAPTER + name, 0, f"{name}:{self.clock}" if kind == "adapter" else ""))

    def resume(self):
        """Whether any router was paused."""
        paused = [each for each in self.world.routers.values() if each.fleet.ledger.pause]
        for dispatcher in paused:
            self.clock += 1
            self.world.counts["requests that a pause held"] += dispatcher.open_requests
            self._write(dispatcher, Entry(PAUSE))
        return bool(paused)

    def _write(self, dispatcher, entry):
        dispatcher.fleet.learn(dispatcher.fleet.ledger.stamped(entry, self.clock))
