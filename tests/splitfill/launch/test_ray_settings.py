"""What the launcher gives Ray's workers. No Ray is started."""

from unittest.mock import Mock

from splitfill import Settings
from splitfill._launch.ray.launcher import RayCluster
from splitfill.settings import RaySettings


def test_workers_of_a_server_that_takes_updates_start_without_its_key(monkeypatch):
    monkeypatch.setattr("splitfill._launch.ray.gang.Gang", gang := Mock())
    settings = Settings("model", host="10.1.2.3", allow_updates=True, api_key="key")
    RayCluster(settings, RaySettings())._add("prefill")
    assert gang.call_args.args[1].api_key is None
