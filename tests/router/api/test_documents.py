"""ScoreDocuments, against lm-eval's windows and transformers' losses."""

import math
import shutil

import grpc
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from router.requests.documents import windows
from splitfill import AsyncClient, InvalidRequestError
from splitfill.v1 import inference_pb2 as pb
from splitfill.v1.inference_pb2_grpc import InferenceStub
from tests.support import oracle
from tests.support.checkpoints import BOS, EOS, MAX_LEN, write_checkpoint
from tests.support.clusters import in_process, run_async
from tests.support.replies import true_logprobs, true_scores

TEXTS = ["a", "the quick brown fox", "東京 is naïve, and then 🦊 says hello to the lazy dog. " * 9]
CHAT = [
    {"role": "system", "content": "the world"},
    {"role": "user", "content": "says [assistant] hello "},
    {"role": "assistant", "content": "東京 fox"},
    {"role": "user", "content": "and then?"},
    {"role": "assistant", "content": [{"type": "text", "text": "the lazy dog"}]},
]
# The tiny checkpoints' template, with transformers' tags for a mask.
TAGGED = (
    "{{ bos_token or '' }}{% for m in messages %}[{{ m.role }}]"
    "{% set body = ' ' ~ (m.content if m.content is string else m.content[0].text) | trim ~ eos_token %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ body }}{% endgeneration %}{% else %}{{ body }}{% endif %}"
    "{{ '\\n' }}{% endfor %}"
)


def close(ours, theirs):
    np.testing.assert_allclose(ours, np.array(theirs, float), atol=oracle.TOLERANCE, rtol=0)


def rolling(ids, size, stride):
    """lm-eval's windows, each as all its tokens and how many it scores."""
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

    pairs = map(make_disjoint_window, get_rolling_token_windows(ids[1:], ids[0], size, size - stride + 1))
    return [(context + scored, len(scored)) for context, scored in pairs]


@given(st.integers(1, 60), st.integers(1, 12), st.data())
def test_windows_are_lm_evals(length, size, data):
    stride = data.draw(st.integers(1, size))
    ours = [
        (list(range(start, stop)), stop - first) for start, first, stop in windows([range(1, length)], size, stride)
    ]
    assert ours == rolling(list(range(length)), size, stride)


@given(st.lists(st.integers(1, 80), unique=True, min_size=2), st.integers(1, 12), st.data())
def test_each_scored_position_is_in_one_window(edges, size, data):
    edges.sort()
    runs = list(map(range, edges[::2], edges[1::2]))
    found = list(windows(runs, size, data.draw(st.integers(1, size))))
    wanted = [position for run in runs for position in run]
    assert [at for each in found for at in range(each.first, each.stop) if at in wanted] == wanted
    assert all(start < first and stop - start == min(stop, size + 1) for start, first, stop in found)


@pytest.mark.parametrize(("size", "stride"), [(16, None), (16, 5), (1, None), (None, None)])
def test_every_position_has_the_score_of_its_window(cluster, size, stride):
    ids = oracle.random_prompt(50 if size else 2 * MAX_LEN + 9, 3)
    scores = cluster.client.score_document(ids, window=size, stride=stride, per_token=True, top_k=2)
    rows, size = [], size or MAX_LEN
    for tokens, count in rolling(ids, size, stride or size):
        rows += list(true_logprobs(cluster.model, tokens[:-1])[-count:])
    expected = np.array(rows)[range(len(rows)), ids[1:]]
    close(scores.logprobs, [math.nan, *expected])
    close(scores.top_logprobs[1:], -np.sort(-np.array(rows))[:, :2])
    assert (scores.token_ids.tolist(), scores.scored_tokens, scores.top_ids[0, 0]) == (ids, len(ids) - 1, -1)
    head = cluster.client.score_document(ids, window=size, stride=stride, per_token=True, head=21)
    close(head.logprobs, scores.logprobs[:21])


def assert_equal_to_lm_eval(cluster, texts, window):
    from lm_eval.api.instance import Instance
    from lm_eval.api.metrics import bits_per_byte
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(cluster.model, device="cpu", dtype="float32", max_length=window, add_bos_token=False)
    totals = theirs.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts], True)
    ours = cluster.client.score_documents(texts, window=window, bos=True)
    close([each.total_logprob for each in ours], totals)
    expected = [bits_per_byte([(total, len(text.encode()))]) for total, text in zip(totals, texts, strict=True)]
    close([each.bits_per_byte for each in ours], expected)
    assert all(each.logprobs is None for each in ours)


def test_totals_are_lm_evals(any_cluster):
    assert_equal_to_lm_eval(any_cluster, TEXTS, 24)


def test_by_default_a_window_fills_every_learned_position(tmp_path):
    with in_process(write_checkpoint(tmp_path, "gpt2", n_positions=32), decode=0, kv_tokens=32) as cluster:
        assert_equal_to_lm_eval(cluster, TEXTS, None)


def test_bos_is_not_doubled_and_bytes_are_those_of_the_scored_tokens(cluster, bos_cluster):
    assert bos_cluster.client.score_document([BOS, 9], bos=True, per_token=True).token_ids.tolist() == [BOS, 9]
    assert cluster.client.score_document([9], bos=True, per_token=True).token_ids.tolist() == [EOS, 9]
    assert bos_cluster.client.score_document("the 東京").bytes == 10
    text = cluster.client.score_document("the 東京", per_token=True)
    assert text.bytes == cluster.client.score_document(text.token_ids).bytes == len(" 東京".encode())


def test_a_chat_is_a_masked_loss(any_cluster):
    tokenizer = transformers.AutoTokenizer.from_pretrained(any_cluster.model)
    masked = tokenizer.apply_chat_template(CHAT, chat_template=TAGGED, return_assistant_tokens_mask=True)
    ids, mask = torch.tensor([masked["input_ids"]]), torch.tensor([masked["assistant_masks"]], dtype=bool)
    loss = oracle.reference_model(any_cluster.model)(ids, labels=ids.where(mask, -100)).loss.item()
    scores = any_cluster.client.score_document({"messages": CHAT}, per_token=True)
    assert (scores.token_ids.tolist(), scores.scored_tokens) == (masked["input_ids"], mask.sum())
    close(math.log(scores.perplexity), loss)
    expected = np.array(true_scores(any_cluster.model, masked["input_ids"]), float)
    close(scores.logprobs, np.where(mask[0], expected, math.nan))
    assert scores.bytes == len(" 東京 fox<eos> the lazy dog<eos>".encode())
    last = any_cluster.client.score_document({"prompt": CHAT[:4], "completion": CHAT[4:]})
    close(last.total_logprob, expected[mask[0]][-last.scored_tokens :].sum())
    assert last.bytes == len(" the lazy dog<eos>")
    short = any_cluster.client.score_document({"messages": CHAT}, per_token=True, window=7, stride=3)
    assert (~np.isnan(short.logprobs)).tolist() == mask[0].tolist()


def test_a_completion_is_tokenized_with_its_prompt(cluster):
    encode = transformers.AutoTokenizer.from_pretrained(cluster.model).encode
    for prompt, completion in (("the lazy", " dog"), ("the lazy ", "dog"), ("the lazy", "東")):
        ids, first = encode(prompt + completion), len(encode("the lazy"))
        pairs = [{"prompt": prompt, "completion": completion}, {"prompt": ids[:first], "completion": ids[first:]}]
        for scores in cluster.client.score_documents(pairs, per_token=True):
            close(scores.logprobs, [math.nan] * first + true_scores(cluster.model, ids)[first:])
    ids = oracle.random_prompt(60, 1)
    late = cluster.client.score_document({"prompt": ids[:57], "completion": ids[57:]}, window=8)
    close(late.total_logprob, sum(true_scores(cluster.model, ids[-9:])[-3:]))


def test_a_bad_document_fails_alone(cluster):
    user, answer = CHAT[1:3]
    bad = [
        ("", "is empty"),
        ([99999], "outside the vocabulary"),
        ([1.5], "wrong type"),
        ("\ud800", "valid Unicode"),
        (None, "wrong type"),
        ({"text": "a"}, "Give it messages"),
        ({"prompt": "a", "completion": [1]}, "differ in kind"),
        ({"prompt": "a", "completion": ""}, "completion is empty"),
        ({"prompt": "a", "completion": "b", "tools": [{}]}, "tools are for"),
        ({"messages": [user]}, "nothing to score"),
        ({"messages": "a"}, "list of objects"),
        ({"messages": [{"from": "gpt"}]}, "no role"),
        ({"messages": [user, answer | {"content": 5}]}, "content of message 1"),
        ({"messages": [user, answer | {"tool_calls": "f"}]}, "tool_calls of message 1"),
        ({"messages": [user | {"role": "judge"}, answer]}, "no role judge"),
        ({"messages": [user, answer], "tools": "{"}, "tools cannot be read"),
        ([1] * 60_000, "windows"),
    ]
    *errors, good = cluster.client.score_documents([*(document for document, _ in bad), [5, 6]], window=1)
    assert [cause for each, (_, cause) in zip(errors, bad, strict=True) if cause not in each.error] == []
    close(good.total_logprob, true_scores(cluster.model, [5, 6])[1])
    with pytest.raises(InvalidRequestError, match="is empty"):
        cluster.client.score_document("")


def test_a_nan_or_a_small_pool_fails_one_document(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with in_process(str(model), decode=0, kv_tokens=256) as cluster:
        nan, good = cluster.client.score_documents([[7] * 20 + [5] + [7] * 20, [7, 8, 9]], window=8, per_token=True)
        large, small = cluster.client.score_documents([[7] * 300, [7, 8, 9]])
    assert ("NaN" in nan.error, "smaller window" in large.error) == (True, True)
    close([good.total_logprob, small.total_logprob], [sum(true_scores(tiny("llama"), [7, 8, 9])[1:])] * 2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"window": 0},
        {"window": MAX_LEN + 1},
        {"window": 4, "stride": 5},
        {"top_k": 1},
        {"top_texts": True},
        {"head": 0},
    ],
)
def test_bad_settings_fail_the_call(cluster, arguments):
    with pytest.raises(InvalidRequestError, match=list(arguments)[-1]):
        cluster.client.score_documents(["a b"], **arguments)


def test_long_requests_and_replies_fit_a_stock_client(cluster):
    documents = [pb.Document(content=pb.Content(tokens=pb.TokenIds(ids=oracle.random_prompt(2000, 0))))]
    documents += [pb.Document(content=pb.Content(tokens=pb.TokenIds(ids=[99999] * 40_000)))]
    request = pb.ScoreDocumentsRequest(documents=documents, per_token=True, top_k=300, top_texts=True)
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        replies = list(InferenceStub(channel).ScoreDocuments(request))
    parts = [part for reply in replies for part in reply.parts]
    assert sum(reply.ByteSize() for reply in replies) > 4 << 20
    assert sum(len(part.top_texts) for part in parts) == 1999 * 300
    assert ("outside the vocabulary" in parts[0].error, parts[-1].totals.scored_tokens) == (True, 1999)


def test_the_async_client(cluster):
    async def scores():
        async with AsyncClient(cluster.grpc_address) as client:
            return await client.score_document(TEXTS[2], window=16, stride=4, bos=True)

    assert (
        run_async(scores()).total_logprob
        == cluster.client.score_document(TEXTS[2], window=16, stride=4, bos=True).total_logprob
    )
