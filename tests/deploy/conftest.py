import os
import secrets

import pytest

from tests.deploy.commands import ROOT


def pytest_runtest_setup(item):
    if item.get_closest_marker("deploy") and "deploy" not in item.config.option.markexpr:
        pytest.skip("takes minutes, and most need root or Kubernetes' programs: run .ci/deploy")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """For the commands that a test starts. Some get another HOME, and should not build the C kernels again."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
