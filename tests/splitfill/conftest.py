import json

import pytest
from typer.testing import CliRunner

from splitfill.cli import app


@pytest.fixture
def splitfill(monkeypatch):
    """Runs the command in this process."""
    monkeypatch.delenv("SPLITFILL_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def score(splitfill, cluster):
    def run(*arguments, **named):
        result = splitfill("score", "--url", cluster.http_url, *arguments, **named)
        result.lines = [json.loads(line) for line in result.stdout.split("\n") if line.startswith("{")]
        return result

    return run
