import os
from functools import cache
from pathlib import Path

# Tests run many workers on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is made

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from splitfill.cli import app

pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import write_checkpoint  # noqa: E402
from tests.support.clusters import in_process  # noqa: E402
from tests.support.mtp import write_with_mtp  # noqa: E402
from tests.support.quantised import write_quantised  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Other folders import HTTP libraries that a GPU host may lack, and one failed import ends the whole run."""
    if config.option.markexpr == "gpu" and not collection_path.is_relative_to(Path(__file__).parent / "gpu"):
        return True
    return None


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is the folder of that family's checkpoint."""
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def twins(tiny, tmp_path_factory):
    """twins(family, format) is that checkpoint quantised, and multiplied out again."""
    return cache(lambda family, format: write_quantised(tiny(family), tmp_path_factory.mktemp(family), format))


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    """with_mtp(family) is a checkpoint that has a layer for multi-token prediction."""
    return cache(lambda family: write_with_mtp(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def cluster(tiny):
    """Shared by all tests that do not care about the topology."""
    with in_process(tiny("llama"), cp=2, chunk_tokens=48) as handle:
        yield handle


@pytest.fixture
def splitfill(monkeypatch):
    """Runs the command in this process."""
    monkeypatch.delenv("SPLITFILL_API_KEY", raising=False)

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
