"""Where `LocalCluster` can also be imported from."""

from splitfill._launch.local import LocalCluster

__all__ = ["LocalCluster"]
