import contextlib
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

import splitfill as package
from splitfill import Sampling
from tests.support.clusters import Services
from tests.support.replies import assert_alike, true_scores

COMMAND = [sys.executable, "-m", "splitfill"]
ROOT = Path(package.__file__).parent.parent


def in_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm-256color"}
    command, shown = [*COMMAND, *map(str, arguments)], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment, cwd=ROOT) as run:
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal says that its program has ended
            while data := os.read(ours, 65536):
                shown += data
    os.close(ours)
    assert run.returncode == 0, shown
    return shown.decode()


def test_help_imports_nothing_slow():
    run = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, cwd=ROOT)
    assert all(command in run.stdout for command in (b"serve", b"score", b"generate", b"status"))
    assert not re.findall(rb"\| +(numpy|grpc|torch|google|pydantic)\b", run.stderr)


def test_every_public_name_can_be_imported():
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_a_terminal_gets_colours_and_no_control_codes_from_the_text(cluster, tmp_path):
    entries = [{"text": "[bold]the :dog: \x1b]0;title\x07\r\u202e"}, {"context": "\x1b[2J", "continuations": ["a"]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
    shown = in_terminal("score", "-i", tmp_path / "in.jsonl", "--url", cluster.http_url)
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert plain != shown
    assert "\x1b" not in plain
    assert r"[bold]the :dog: \x1b]0;title\x07\r\u202e" in plain
    assert f"perplexity {cluster.client.score(entries[0]['text']).perplexity:.0f}"[:13] in plain


def test_a_file_gets_a_progress_bar(cluster, tmp_path):
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    shown = in_terminal("score", "-i", tmp_path / "in.txt", "-o", tmp_path / "out", "--url", cluster.http_url)
    assert "100%" in shown
    assert len((tmp_path / "out").read_text().splitlines()) == 2


def test_score_starts_its_own_model(splitfill, tiny):
    flags = "--model", tiny("llama"), "--device", "cpu", "--kv-tokens", 2048
    result = splitfill("score", "--per-token", *flags, input='{"ids": [4, 5, 6]}')
    assert_alike(json.loads(result.stdout)["splitfill"]["logprobs"], true_scores(tiny("llama"), [4, 5, 6]))


def test_generate(splitfill, cluster):
    expected = cluster.client.generate("the dog", Sampling(max_tokens=12, seed=5)).text.encode() + b"\n"
    flags = "--max-tokens", 12, "--seed", 5, "--url"
    assert splitfill("generate", "the dog", *flags, f"{cluster.http_url}/v1").stdout_bytes == expected
    assert splitfill("generate", *flags, f"grpc://{cluster.grpc_address}", input="the dog").stdout_bytes == expected


def test_status(splitfill, cluster):
    for _ in range(2):
        cluster.client.score(list(range(1, 200)))
    report = json.loads(splitfill("status", "--json", "--url", cluster.http_url).stdout)
    shown = splitfill("status", "--url", cluster.http_url).stdout
    assert report["cached_tokens"] > 0
    assert f"Cache hits: {report['cached_tokens']:,} of {report['prompt_tokens']:,}" in shown
    assert all(worker["address"] in shown for worker in report["workers"])


def test_a_server_that_is_not_there(splitfill):
    with Services() as services:
        assert "splitfill serve" in splitfill("status", "--url", f"http://{services.address()}", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--url", "localhost"], "http://HOST:PORT"),
        (["--url", "localhost", "--model", "any"], "only one"),
        (["--url", "localhost", "--cp", "2"], "--model starts"),
        (["--url", "localhost", "--shard-weights"], "--model starts"),
        (["--url", "localhost", "--input", "file"], "not both"),
    ],
)
def test_flags_that_make_no_sense(splitfill, arguments, cause):
    assert cause in splitfill("score", "text", *arguments, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "equivalent"),
    [
        ("serve m --tp 8", "`--cp 8 --decode-ranks 8 --shard-weights`"),
        ("serve --tensor-parallel-size=4 m", "`--cp 4 --decode-ranks 4 --shard-weights`"),
        ("serve m -tp 2 --ray", "`--cp 2 --decode-ranks 2 --shard-weights`"),
        ("verify m --tensor_parallel_size", "`--cp N --decode-ranks N --shard-weights`"),
        ("serve m --enable-expert-parallel --port 80", "`--cp N --decode-ranks N --shard-weights`"),
        ("serve m --pipeline-parallel-size 2", "`--cp 2 --decode-ranks 2 --shard-weights`"),
        ("serve m --dp-size 3", "`--prefill 3 --decode 3`"),
        ("decode m --tp-size=8", "`splitfill decode` takes --decode-ranks"),
    ],
)
def test_the_flags_of_other_servers_get_our_equivalent(splitfill, arguments, equivalent):
    complaint = splitfill(*arguments.split(), status=2).stderr
    assert equivalent in complaint and "splitfill plan MODEL" in complaint
