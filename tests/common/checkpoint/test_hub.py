"""Models by name, from a hub on loopback."""

import hashlib
import itertools
import json
import os
import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import huggingface_hub
import pytest

from common.checkpoint import Checkpoint
from common.checkpoint.tokenizer import read_tokenizer
from splitfill import Sampling, Settings, StartupError
from splitfill._cli import role
from splitfill.settings import RoleSettings
from tests.support import oracle
from tests.support.checkpoints import edited, write_checkpoint
from tests.support.clusters import processes, wait_until

NAME = "team/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.main = {}, None
        # For the paths that end so: a status, or None for no reply, and the hub's name for the error.
        self.failures = {}
        self.after_download = lambda name: None

    def push(self, folder):
        self.main = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[self.main] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return self.main

    def end(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if failure := next((failure for end, failure in hub.failures.items() if path.endswith(end)), None):
            return self.reply(*failure) if failure[0] else None
        if f"/{NAME}" not in path:
            return self.reply(404, "RepoNotFound")
        revision, name = path.partition("/resolve/")[2].split("/", 1)
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.reply(404, "RevisionNotFound")
        files = hub.commits[commit]
        if name not in files:
            return self.reply(404, "EntryNotFound", commit=commit)
        self.reply(200, data=files[name], commit=commit)
        return hub.after_download(name) if self.command == "GET" else None

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, error=None, data=b"", commit=None):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server, constants = Hub(), huggingface_hub.constants
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "cache")
    for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    # The library has read its variables already, and would wait 23 s in all between its retries.
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Time", (), {"sleep": lambda _: None}))
    huggingface_hub.close_session()
    yield server
    server.end()
    huggingface_hub.close_session()


def read_all(name=NAME, **flags):
    checkpoint = Checkpoint(Settings(name, **flags))
    template = read_tokenizer(checkpoint.files).chat_template
    return (
        checkpoint.fingerprint(),
        checkpoint.generation_config,
        template,
        [path.read_bytes() for path in checkpoint.files.weights],
    )


@pytest.mark.parametrize(
    ("end", "failure", "cause"),
    [
        ("generation_config.json", (503,), "503 Service Unavailable.*generation_config.json"),
        ("generation_config.json", (None,), "generation_config.json.*disconnected"),
        ("tokenizer_config.json", (429,), "429 Too Many Requests.*tokenizer_config.json"),
        ("model.safetensors", (500,), "500 Internal Server Error.*model.safetensors"),
        ("", (403,), "403 Forbidden"),
        ("/config.json", (403,), "403 Forbidden"),
        ("/config.json", (403, "GatedRepo"), "is gated.*HF_TOKEN"),
        ("", (503,), "503 Service Unavailable"),
    ],
)
def test_a_failure_is_not_taken_for_a_missing_file(hub, tiny, end, failure, cause):
    hub.push(tiny("llama"))
    hub.failures[end] = failure
    with pytest.raises(StartupError, match=cause):
        read_all()
    hub.failures = {"": (503,)}  # nor is what that left in the cache taken for the whole model
    with pytest.raises(StartupError, match="503"):
        read_all()
    hub.failures = {}
    assert read_all() == read_all(tiny("llama"))


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("team/other", None, "has no such model"),
        (NAME, "v2", "no branch, tag or commit 'v2'"),
        ("/no/such/folder", None, "neither a folder nor"),
    ],
)
def test_a_wrong_name_is_told_apart(hub, tiny, name, revision, cause):
    hub.push(tiny("llama"))
    with pytest.raises(StartupError, match=cause):
        read_all(name, revision=revision)


def test_a_mirror_may_answer_with_a_bare_404(hub, tiny):
    hub.push(tiny("qwen2"))
    hub.failures = dict.fromkeys(["/model.safetensors", "/chat_template.jinja"], (404,))
    assert read_all() == read_all(tiny("qwen2"))


def test_a_push_between_two_shards_changes_nothing(hub, tiny, tmp_path):
    newer = write_checkpoint(tmp_path / "newer", "qwen2", seed=1)
    hub.push(tiny("qwen2"))
    hub.after_download = lambda name: "-00001-" in name and hub.push(newer)
    assert read_all() == read_all(tiny("qwen2"))
    assert read_all() == read_all(newer)


@pytest.mark.parametrize(
    ("outage", "filled_by"),
    [*itertools.product(["HF_HUB_OFFLINE", "no connection"], ["splitfill", "another program"]), ("503", "splitfill")],
)
def test_the_cache_serves_without_the_hub(hub, tiny, monkeypatch, outage, filled_by):
    commit = hub.push(tiny("qwen2"))
    if filled_by == "splitfill":
        read_all()
    else:
        for name in hub.commits[commit]:
            huggingface_hub.hf_hub_download(NAME, name)
    hub.failures[""] = (503,)
    if outage == "no connection":
        hub.end()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "HF_HUB_OFFLINE")
    assert read_all() == read_all(revision=commit) == read_all(tiny("qwen2"))


def test_weights_that_were_never_cached_are_not_said_to_be_missing_from_the_model(hub, tiny):
    hub.push(tiny("llama"))
    Checkpoint(Settings(NAME)).fingerprint()
    hub.end()
    with pytest.raises(StartupError, match="hub is out of reach, and the cached copy"):
        read_all()


@pytest.mark.slow
def test_a_worker_that_restarts_after_a_push_loads_the_clusters_commit(hub, tiny, tmp_path):
    commit, prompt = hub.push(tiny("llama")), oracle.random_prompt(9, 0)
    with processes(NAME) as cluster:
        hub.push(write_checkpoint(tmp_path / "newer", "llama", seed=1))
        (pid,) = cluster.workers("decode")[0]["pids"]
        os.kill(pid, signal.SIGKILL)

        def replaced():
            with suppress(httpx.TransportError):
                return cluster.workers("decode")[0]["pids"] not in ([], [pid])

        wait_until(replaced, 120)
        generation = cluster.client.generate(prompt, Sampling(max_tokens=4, temperature=0, ignore_eos=True))
    assert generation.choices[0].token_ids.tolist() == oracle.greedy(tiny("llama"), prompt, 4)
    assert [path.name for path in (tmp_path / "cache").glob("*/snapshots/*")] == [commit]


def test_a_role_that_is_started_by_hand_keeps_its_commit(hub, tiny, monkeypatch):
    """A rank that loses its group runs this command line again."""
    commit, commands = hub.push(tiny("llama")), []
    monkeypatch.setattr(os, "execve", lambda _, command, __: commands.append(command))
    role.run("prefill", Settings(NAME), RoleSettings())
    assert json.loads(commands[0][-1])["settings"]["revision"] == commit


@pytest.mark.parametrize(
    ("file", "change", "field"),
    [
        ("generation_config.json", {"top_k": 5}, "generation_config"),
        ("tokenizer_config.json", {"chat_template": "other"}, "tokenizer"),
        ("generation_config.json", {"transformers_version": "9"}, None),
    ],
)
def test_roles_that_read_different_commits_differ_in_their_fingerprint(tiny, tmp_path, file, change, field):
    ours, theirs = read_all(tiny("llama"))[0], read_all(edited(tiny("llama"), tmp_path, file, **change))[0]
    assert [name for name in ours if ours[name] != theirs[name]] == ([field] if field else [])
