import json

import pytest


@pytest.fixture
def score(splitfill, cluster):
    def run(*arguments, **named):
        result = splitfill("score", "--url", cluster.http_url, *arguments, **named)
        result.lines = [json.loads(line) for line in result.stdout.split("\n") if line.startswith("{")]
        return result

    return run
