"""A pytest plugin for benchmarks.card. It runs a share of the tests, and writes each outcome as soon as it is known."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

NOT_REACHED = "not reached"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard")
    parser.addoption("--outcomes")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    shard, shards = map(int, config.option.shard.split("/"))
    known = read_outcomes(Path(config.option.outcomes))
    items[:] = [item for item in items[shard::shards] if known.get(item.nodeid, NOT_REACHED) == NOT_REACHED]
    _write(config, {item.nodeid: NOT_REACHED for item in items})


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    _write(item.config, {item.nodeid: "unfinished"})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.failed:
        _write(item.config, {item.nodeid: f"failed: {report.longreprtext[-3000:]}\n{report.capstderr[-2000:]}"})
        if "CUDA error" in report.longreprtext:  # it sticks to the process, and would fail every later test
            item.session.shouldfail = "a CUDA error"
    elif report.when == "call" or report.skipped:
        _write(item.config, {item.nodeid: report.outcome})
    return report


def read_outcomes(path: Path) -> dict[str, str]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return {name: outcome for line in lines if line.endswith("\n") for name, outcome in json.loads(line).items()}


def _write(config: pytest.Config, outcomes: dict[str, str]) -> None:
    with open(config.option.outcomes, "a") as file:
        print(json.dumps(outcomes), file=file)
