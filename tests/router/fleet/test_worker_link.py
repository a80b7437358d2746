"""What travels between a router and its workers, on real streams."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from prefill_worker.scheduler import PrefillScheduler
from router.fleet import commands, discovery, worker_link
from splitfill import UnavailableError
from tests.support import oracle
from tests.support.clusters import in_process, run_async, wait_until


def test_a_logit_bias_that_512_prompts_share_reaches_each_worker_once(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 49_152, "max_position_embeddings": 64}
    transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes).save_pretrained(tmp_path)
    write, add, sent_bytes, biases = worker_link.Link.write_commands, PrefillScheduler.add, [], []

    def measured(link, batch):
        message = write(link, batch)
        sent_bytes.append(message.ByteSize())
        return message

    monkeypatch.setattr(worker_link.Link, "write_commands", measured)
    monkeypatch.setattr(
        PrefillScheduler, "add", lambda own, job: (biases.append(job.sampling.logit_bias), add(own, job))
    )
    bias = {str(token): 100 if token == 48_999 else -1 for token in range(49_000)}
    with in_process(str(tmp_path), random_weights=True, decode=0) as cluster:
        prompts = [[1, token] for token in range(512)]
        reply = cluster.complete(prompt=prompts, max_tokens=1, temperature=0, logit_bias=bias, return_token_ids=True)
    assert reply.status_code == 200
    assert [choice["token_ids"] for choice in reply.json()["choices"]] == [[48_999]] * 512
    assert sum(sent_bytes) < 1 << 20
    assert len(biases) == 512 and len(set(map(id, biases))) == 1


class Cable:
    """Stands between the router and its prefill group, whose stream it can cut while the group lives on."""

    def __init__(self, monkeypatch):
        self.plugged, keep_attached, listen = True, discovery.keep_attached, worker_link._listen

        async def note(peer, dispatcher):
            self.peer, self.dispatcher = peer, dispatcher
            await keep_attached(peer, dispatcher)

        async def until_unplugged():
            while self.plugged:
                await asyncio.sleep(0.01)
            raise ConnectionError("unplugged")

        async def listen_if_plugged(stream, link):
            if not self.plugged:
                await until_unplugged()
            await worker_link.until_one_ends(listen(stream, link), until_unplugged())

        monkeypatch.setattr(discovery, "keep_attached", note)
        monkeypatch.setattr(worker_link, "_listen", listen_if_plugged)

    def plug(self, plugged):
        self.plugged = plugged
        wait_until(lambda: bool(self.peer.send) == plugged)

    def flush(self):
        run_async(commands.flush_cache(self.dispatcher))


@pytest.fixture
def cabled(tiny, monkeypatch):
    cable = Cable(monkeypatch)
    with in_process(tiny("llama"), decode=0) as cluster:

        def is_cached():
            usage = cluster.complete(prompt=oracle.random_prompt(50, 0), max_tokens=1).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 0

        assert not is_cached() and is_cached()
        yield cable, is_cached


def test_a_flush_returns_once_it_is_done_and_is_not_repeated(cabled):
    cable, is_cached = cabled
    cable.flush()
    assert cable.peer.load.kv_pages_cached == 0 and not is_cached()
    cable.plug(False)
    cable.plug(True)
    assert is_cached()


def test_a_flush_waits_for_a_detached_worker(cabled):
    cable, is_cached = cabled
    cable.plug(False)
    with ThreadPoolExecutor() as threads:
        flush = threads.submit(cable.flush)
        with pytest.raises(TimeoutError):
            flush.result(0.3)
        cable.plug(True)
        flush.result(10)
    assert not is_cached()


def test_a_flush_past_its_deadline_names_the_worker_and_still_comes_before_its_next_job(cabled, monkeypatch):
    cable, is_cached = cabled
    monkeypatch.setattr(commands, "ACKNOWLEDGEMENT_TIMEOUT_S", 0.2)
    cable.plug(False)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(is_cached)
        wait_until(lambda: cable.dispatcher.open_requests)
        with pytest.raises(UnavailableError, match=rf"0.2 s by the prefill worker at {cable.peer.address} \(unplugged"):
            cable.flush()
        cable.plug(True)
        assert not waiting.result()
