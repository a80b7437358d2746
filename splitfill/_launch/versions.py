"""Brings a cluster to one version of its model, after the files have changed under it."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

# Restarts cannot help when the members read different copies of the files, as nodes of a Ray cluster may.
MOST_RESTARTS = 3

logger = logging.getLogger(__name__)


class Member(Protocol):
    """A router, a prefill group or a decode worker."""

    start_at_s: float

    @property
    def label(self) -> str: ...

    @property
    def version(self) -> dict[str, str]:
        """A digest of each part of the model that it has read. Empty while it starts."""

    def restart(self) -> None: ...


class VersionKeeper:
    """The member that started last has the newest files, so those that differ from it are restarted.

    Changed files alone restart nothing, and neither does a worker that fails to load them.
    """

    def __init__(self) -> None:
        # Since the members last agreed.
        self._restarts: Counter[Member] = Counter()

    def reconcile(self, members: Sequence[Member]) -> None:
        newest: dict[str, str] = {}
        agreed = True
        for member in sorted(members, key=lambda member: member.start_at_s, reverse=True):
            version = member.version
            changed = [part for part, digest in version.items() if newest.get(part, digest) != digest]
            agreed &= bool(version) and not changed
            if changed:
                self._replace(member, ", ".join(changed))
            else:
                newest |= version
        if agreed and self._restarts:
            self._restarts.clear()
            logger.warning("The cluster has one version of the model again: weight_version %s.", newest.get("weights"))

    def _replace(self, member: Member, changed: str) -> None:
        self._restarts[member] += 1
        if self._restarts[member] <= MOST_RESTARTS:
            logger.warning("The model's files have changed (%s). Restarting %s to load them.", changed, member.label)
            member.restart()
        elif self._restarts[member] == MOST_RESTARTS + 1:
            message = "After %d restarts, %s still differs from the others (%s). Give every node the same files."
            logger.error(message, MOST_RESTARTS, member.label, changed)
