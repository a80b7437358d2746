"""`--local-ranks`: one host's part of a group, started, restarted and drained together."""

from splitfill._launch.local import LocalCluster, Unit
from splitfill.settings import Assignment


class LocalRanks(LocalCluster):
    """It has no router. Entering it waits until the whole group has met, with any ranks on other hosts."""

    def __init__(self, module: str, assignments: list[Assignment]) -> None:
        super().__init__(assignments[0].settings)
        self._unit = Unit(module, assignments)

    def _settle_settings(self) -> None:
        """It serves no API, and its secret is the one that the other hosts have."""

    def _lay_out(self) -> list[Unit]:
        return [self._unit]
