"""What only a card can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from common.engine.batch import SequenceRows
from common.engine.sampling.readout import Readout
from common.engine.transfer.staging import StagingBuffer
from common.protocol.jobs import PROMPT, Job, Lease, Scoring
from common.protocol.jobs import Sampling as JobSampling
from common.protocol.records import Columns
from splitfill import Sampling, ScoreOptions
from tests.gpu.backends import needs_card, needs_hopper, open_triton, serving
from tests.support import oracle
from tests.support.bits import bits_of
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import decode_parts, prefill_parts

pytestmark = [pytest.mark.gpu, needs_card]
EVERYTHING = ScoreOptions(top_k=5, rank=True, entropy=True, named_ids=[7, 3])
VOCAB_SIZE, LONGEST = 64000, 32768
READ_STAGED = """
import asyncio, sys, torch
from common.engine.backends.cuda.card import Card
from common.engine.backends.cuda.sharing import CardShare
from common.engine.transfer.staging import StagingReader
from common.protocol.messages import Staged, StagingOffer
card = Card(CardShare(0, 1))
reader = StagingReader(card, card.ipc)
memory = asyncio.run(reader.map(StagingOffer(*map(bytes.fromhex, sys.argv[1:3]))))
print(asyncio.run(reader.fetch(memory, Staged(*map(int, sys.argv[3:])))).view(torch.int32).tolist())
"""


def write_wide(folder, family):
    """Wide enough for cuBLAS to want split-K."""
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "head_dim": 128}
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": LONGEST, "initializer_range": 0.03}
    return write_checkpoint(folder, family, **shape, **sizes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("wide"), "qwen3")


def prompt_of(length, seed=0):
    return oracle.random_prompt(length, seed, VOCAB_SIZE)


def test_errors_are_no_larger_than_those_of_transformers_in_bfloat16(model):
    prompt, sampling = prompt_of(1500), Sampling(max_tokens=500, seed=0, ignore_eos=True)
    with serving(model, "bfloat16") as cluster:
        generation = cluster.client.generate(prompt, sampling, prompt_scores=EVERYTHING, output_scores=EVERYTHING)
        own_only = cluster.client.score(prompt).logprobs[1:]
    (choice,) = generation.choices
    tokens = torch.tensor(prompt + choice.token_ids.tolist())

    def logprobs(logits):
        return logits[:-1].float().cpu().log_softmax(1).gather(1, tokens[1:, None])[:, 0].numpy()

    with torch.no_grad():
        peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).cuda()
        theirs, exact = logprobs(peer(tokens[None].cuda()).logits[0]), logprobs(oracle.logits(model, tokens))
    scored, decoded = slice(len(prompt) - 1), slice(len(prompt) - 1, None)
    for ours, span in [
        (generation.prompt_scores.logprobs[1:], scored),
        (own_only, scored),
        (choice.scores.logprobs, decoded),
    ]:
        assert np.linalg.norm(ours - exact[span]) <= np.linalg.norm(theirs[span] - exact[span])


ASKED = [(prompt_of(length), options) for length in (2, 130, 3000) for options in (EVERYTHING, ScoreOptions())]


@pytest.fixture(scope="module")
def bits_alone(model):
    with serving(model, "bfloat16", decode=0, overlap=False) as cluster:
        return [bits_of(cluster.client.score(*request)) for request in ASKED]


@needs_hopper
@pytest.mark.parametrize(("cp", "chunk_tokens"), [(1, None), (1, 0), (1, 7), (2, 500), (3, None), (8, 333)])
def test_same_bits_in_a_batch_at_any_chunk_size_on_any_ranks(model, bits_alone, cp, chunk_tokens):
    """Over NCCL if there is a card for each rank, and over gloo if not."""
    flags = {"decode": 0, "cp": cp, "chunk_tokens": chunk_tokens}
    with serving(model, "bfloat16", **flags) as cluster, ThreadPoolExecutor(len(ASKED)) as threads:
        assert list(threads.map(lambda request: bits_of(cluster.client.score(*request)), ASKED)) == bits_alone


@needs_hopper
def test_same_bits_with_biases(tmp_path):
    """A product with a bias takes another path through cuBLASLt."""
    biased = write_wide(tmp_path, "llama-biased")
    with serving(biased, "bfloat16", decode=0) as cluster:
        alone = [bits_of(cluster.client.score(*request)) for request in ASKED]
    with serving(biased, "bfloat16", decode=0, chunk_tokens=77) as cluster, ThreadPoolExecutor(len(ASKED)) as threads:
        assert list(threads.map(lambda request: bits_of(cluster.client.score(*request)), ASKED)) == alone


def generated_bits(model, **flags):
    """One request at a time, since decode's rounding depends on its batch."""
    sampling = Sampling(max_tokens=70, seed=5, top_p=0.9, repetition_penalty=1.2, ignore_eos=True)
    with serving(model, "bfloat16", chunk_tokens=300, **flags) as cluster:
        generations = [cluster.client.generate(prompt_of(n), sampling, output_scores=EVERYTHING) for n in (1, 64, 2000)]
    return [bits_of(generation.choices[0].scores) for generation in generations]


@pytest.fixture(scope="module")
def default_bits(model):
    return generated_bits(model, kv_tokens=None)  # pools from free memory


@pytest.mark.parametrize(
    "flags", [{"overlap": False}, {"kv_transport": "grpc"}, pytest.param({"cp": 2}, marks=needs_hopper)], ids=str
)
def test_generation_on_the_whole_card_does_not_depend_on_overlap_transport_or_ranks(model, default_bits, flags):
    assert generated_bits(model, **flags) == default_bits


@needs_hopper
def test_with_same_bits_rollouts_equal_their_rescoring(model):
    prompts, sampling = [prompt_of(n) for n in (1, 64, 2000)], Sampling(max_tokens=70, n=3, seed=5, ignore_eos=True)
    with serving(model, "bfloat16", same_bits=True) as cluster:
        generations = cluster.client.generate_batch(prompts, sampling, output_scores=ScoreOptions())
        for prompt, generation in zip(prompts, generations, strict=True):
            for choice in generation.choices:
                rescored = cluster.client.score(prompt + choice.token_ids.tolist(), ScoreOptions(start=len(prompt)))
                assert bits_of(rescored) == bits_of(choice.scores)


def test_another_process_reads_the_staging_buffer():
    """Without this, a silent fall back to gRPC would pass every other test."""
    card = open_triton(torch.bfloat16).device
    buffer = StagingBuffer(card, card.ipc, 1 << 16)
    buffer.take(1024)
    buffer.words(region := buffer.take(64)).copy_(torch.arange(16))
    torch.cuda.synchronize()
    arguments = [part.hex() for part in buffer.offer] + [str(region.offset), str(region.nbytes)]
    command = [sys.executable, "-c", READ_STAGED, *arguments]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).strip() == str(list(range(16)))


def engine_for(model, parts):
    return parts(model, device="cuda", kv_tokens=LONGEST, chunk_tokens=0, decode=0).engine


def launch(engine, positions, choice, columns):
    """A step over these positions of one sequence. Every row is scored, or the one row draws."""
    tokens = np.array(prompt_of(positions.stop + 1), np.int32)
    job = Job(Lease("a", 0), tokens, 1, sampling=JobSampling(top_p=0.9, presence_penalty=1, logit_bias={3: 1.0}))
    inputs = engine.device.to_device(tokens[positions.start : positions.stop].astype(np.int64))
    hidden = engine.forward([SequenceRows(positions, positions.stop, range(LONGEST // 64))], inputs)
    predicted = range(positions.start + 1, positions.stop + 1)
    readout = Readout(job, choice, range(len(positions)), predicted, tokens, Scoring(columns))
    return engine.head.launch(hidden, inputs, [readout] if columns.logprob else [])


@pytest.mark.parametrize("columns", [Columns(True), Columns(True, True, True, 20)], ids=["own", "everything"])
@torch.inference_mode()
def test_unbounded_logits(model, columns):
    """At the context limit and without chunks, the logits would take 7.8 GiB."""
    engine, peaks = engine_for(model, prefill_parts), []
    for asked in (Columns(), columns):
        torch.cuda.reset_peak_memory_stats()
        results = list(launch(engine, range(LONGEST - 1), PROMPT, asked).collect())
        peaks.append(torch.cuda.max_memory_allocated())
    assert sum(len(fragment.records) for _, fragment in results) == LONGEST - 1
    assert peaks[1] - peaks[0] <= engine.backend.limits.head_bytes // 3  # the tile is there in both


@pytest.mark.parametrize("parts", [prefill_parts, decode_parts])
@torch.inference_mode()
def test_launching_a_step_never_waits_for_the_card(model, parts):
    engine = engine_for(model, parts)
    positions, choice = (range(1), 0) if parts is decode_parts else (range(300), PROMPT)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [launch(engine, positions, choice, columns) for columns in (Columns(True), Columns(True, top_k=5))]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for output in outputs:
        ((_, fragment),) = output.collect()
        assert np.isfinite(fragment.records["logprobs"]).all()
