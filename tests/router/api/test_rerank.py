"""Reranking, through Cohere's client and against transformers."""

import codecs
import shutil
from functools import cache

import cohere
import pytest
import torch
import transformers

from router.text.rerank_template import RerankTemplate
from router.text.vocabulary import Vocabulary
from splitfill import AsyncClient, InvalidRequestError, StartupError
from tests.support.checkpoints import EOS, VOCAB_SIZE, byte_level_tokenizer, write_tokenizer
from tests.support.clusters import in_process, run_async

QUERY = "what does the quick brown fox do when it meets the lazy dog"
DOCUMENTS = ["the fox jumps over the dog", "hello to the world", "", "é {query} 🙂", "and then the other dog says"]
JUDGE = (
    "Decide whether the document answers the query.\n\nQuery: {}\n\nDocument: {}\n\n"
    "Is the document relevant? Answer Yes or No."
)
TEMPLATE = 'prompt = """\nQ: {query}<eos>\nD: {document}<eos>é"""\nyes = "good"\nno = "bad"\n'


@cache
def loaded(folder):
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)


def chance(folder, ids, yes, no):
    tokenizer, model = loaded(folder)
    with torch.no_grad():
        weights = model(torch.tensor([ids])).logits[0, -1].softmax(0)
    good, bad = (weights[[tokenizer.encode(f".{each}")[-1] for each in side]].sum() for side in (yes, no))
    return float(good / (good + bad))


def turn(tokenizer, question):
    return tokenizer.apply_chat_template([{"role": "user", "content": question}], tokenize=False) + "[assistant]"


def expected(folder, document, query=QUERY):
    tokenizer, _ = loaded(folder)
    ids = tokenizer.encode(turn(tokenizer, JUDGE.format(query, document)), add_special_tokens=False)
    return chance(folder, ids, "yY", "nN")


def by_index(results):
    return [each.relevance_score for each in sorted(results, key=lambda each: each.index)]


def test_every_client_gets_transformers_scores_best_first(any_cluster):
    scores = [expected(any_cluster.model, document) for document in DOCUMENTS]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    asked = {"model": any_cluster.model, "query": QUERY, "documents": DOCUMENTS}
    connection = {"api_key": "unused", "base_url": any_cluster.http_url, "httpx_client": any_cluster.http}

    async def without_blocking():
        async with AsyncClient(any_cluster.grpc_address) as client:
            return await client.rerank(QUERY, DOCUMENTS)

    first = cohere.Client(**connection).rerank(**asked, return_documents=True).results
    assert [each.document.text for each in first] == [DOCUMENTS[index] for index in order]
    second = cohere.ClientV2(**connection).rerank(**asked).results
    for results in (first, second, any_cluster.client.rerank(QUERY, DOCUMENTS), run_async(without_blocking())):
        assert [each.index for each in results] == order
        assert by_index(results) == pytest.approx(scores, abs=1e-4)
    assert [each.index for each in cohere.ClientV2(**connection).rerank(**asked, top_n=2).results] == order[:2]
    assert [each.index for each in any_cluster.client.rerank(QUERY, DOCUMENTS, top_n=1)] == order[:1]


def test_jinas_shape_with_the_query_computed_once(cluster):
    tokenizer, query = loaded(cluster.model)[0], QUERY * 8
    documents = [{"title": "t", "text": text, "id": [at]} for at, text in enumerate(DOCUMENTS)]
    body = {"query": query, "documents": documents, "rank_fields": ["title", "text"], "cache_salt": "once"}
    reply = cluster.http.post("/rerank", json=body).json()
    joined = [f"title: t\ntext: {text}" for text in DOCUMENTS]
    for each in reply["results"]:
        assert each["document"] == documents[each["index"]]
        assert each["relevance_score"] == pytest.approx(expected(cluster.model, joined[each["index"]], query), abs=1e-4)
    lengths = [len(tokenizer.encode(turn(tokenizer, JUDGE.format(query, text)))) for text in joined]
    assert reply["usage"]["total_tokens"] == sum(lengths)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 4 * len(tokenizer.encode(query))


def test_a_document_comes_back_whole_and_each_field_is_read_once(cluster):
    document = {"text": DOCUMENTS[0], "ids": list(range(50_000))}
    body = {"query": QUERY, "documents": [document], "rank_fields": ["text"] * 64}
    [result] = cluster.http.post("/rerank", json=body).json()["results"]
    assert result["document"] == document
    assert result["relevance_score"] == pytest.approx(expected(cluster.model, DOCUMENTS[0]), abs=1e-4)


@pytest.mark.parametrize("path", ["/score", "/v1/score"])
@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents"), ("queries", "items")])
@pytest.mark.parametrize("queries", [QUERY, ["a dog", "a fox"]])
def test_vllms_pairs(cluster, path, names, queries):
    reply = cluster.http.post(path, json=dict(zip(names, (queries, DOCUMENTS[:2]), strict=True))).json()
    pairs = zip(DOCUMENTS, [queries] * 2 if isinstance(queries, str) else queries, strict=False)
    scores = [pytest.approx(expected(cluster.model, *pair), abs=1e-4) for pair in pairs]
    assert reply["data"] == [{"index": at, "object": "score", "score": score} for at, score in enumerate(scores)]


def test_the_likelihood_of_the_query(cluster):
    tokenizer, model = loaded(cluster.model)
    scores = []
    for document in DOCUMENTS:
        start = turn(tokenizer, f"Document: {document}\n\nWrite a question that this document answers.")
        ids, known = torch.tensor([tokenizer.encode(f"{start} the dog")]), len(tokenizer.encode(start))
        scores.append(
            float((-model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= known, -100)).loss).exp().detach())
        )
    results = cluster.client.rerank("the dog", DOCUMENTS, method="query_likelihood")
    assert by_index(results) == pytest.approx(scores, rel=1e-3)


def test_long_texts_lose_their_ends(cluster):
    def usage(**fields):
        return cluster.http.post("/v1/rerank", json={"query": QUERY} | fields).json()["usage"]["total_tokens"]

    long = "the" + " dog" * 400_000
    [short] = cluster.client.rerank(QUERY, [long], max_tokens_per_doc=3, max_tokens_per_query=1)
    assert short.relevance_score == pytest.approx(expected(cluster.model, "the dog dog", "w"), abs=1e-4)
    assert usage(documents=[long]) == usage(documents=[long], query=long) == 1023
    assert 1000 < usage(documents=["<eos>" * 5000]) <= 1023


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_and_texts_that_spell_control_tokens(tiny, tmp_path, encoding):
    model, tokenizer = shutil.copytree(tiny("llama"), tmp_path / "model"), byte_level_tokenizer()
    tokenizer.add_tokens(["<think>"])
    write_tokenizer(model, tokenizer)
    (path := tmp_path / "rerank.toml").write_bytes(codecs.encode(TEMPLATE.replace("\n", "\r\n"), encoding))

    def ids(*pieces):
        return [token for piece in pieces for token in tokenizer.encode(piece).ids]

    prompt = [*ids("Q: a", *"<eos>"), EOS, *ids("\nD: b", *"<think><eos>"), EOS, *ids("é")]
    with in_process(str(model), rerank_template=str(path), decode=0) as cluster:
        [result] = cluster.client.rerank("a<eos>", ["b<think><eos>"])
        with pytest.raises(InvalidRequestError, match="no instruction"):
            cluster.client.rerank("a", ["b"], instruction="Be fair.")
    assert prompt.count(EOS) == 2
    assert result.relevance_score == pytest.approx(chance(str(model), prompt, "g", "b"), abs=1e-4)


def template_for(model, override=None):
    return RerankTemplate.of(model, Vocabulary(byte_level_tokenizer()._tokenizer, VOCAB_SIZE), None, override)


def test_the_prompt_follows_the_model():
    assert template_for("Qwen/Qwen3-Reranker-0.6B") == template_for("renamed", "qwen3-reranker")
    text, _ = template_for("Qwen/Qwen3-Reranker-4B").judge.fill({"instruction": "i", "query": "q", "document": "d"})
    assert text.endswith(
        "user\n<Instruct>: i\n<Query>: q\n<Document>: d<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert template_for("a base model").judge.text.endswith("Answer Yes or No.\nAnswer:")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{query} {document}", "not valid TOML"),
        ('prompt = "{query}"', r"lacks \{document\}"),
        ('prompt = "{query}{document}"\ninstruction = "x"', r"lacks \{instruction\}"),
        ('prompt = "{query}{document}"\nYes = "x"', "the key 'Yes'"),
        ('prompt = "{query}{document}"\nyes = 1', "yes must be a string"),
        ('prompt = "{query}{document}"\nyes = "not bad"', "different tokens"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, text, cause):
    (path := tmp_path / "rerank.toml").write_text(text)
    with pytest.raises(StartupError, match=cause):
        template_for("m", str(path))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/rerank", {"query": " ", "documents": ["a"]}, "query is empty"),
        ("/rerank", {"query": "🙂", "documents": ["a"], "max_tokens_per_query": 1}, "query is empty"),
        ("/rerank", {"query": "q", "documents": ["a"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "q", "documents": []}, "number of documents"),
        ("/rerank", {"query": "q", "documents": ["a"] * 5000}, "up to 4096"),
        ("/rerank", {"query": "q", "documents": ["a", {"image": "x"}]}, "Document 1 has no text"),
        ("/rerank", {"query": "q", "documents": ["a"], "max_chunks_per_doc": 4}, "max_chunks_per_doc"),
        ("/rerank", {"query": "q", "documents": ["a"], "instruction": "x" * 2000}, "maximum context length"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "2 queries for 1 documents"),
        ("/v1/score", {"text_1": "a"}, "exactly one of documents"),
    ],
)
def test_refusals(cluster, path, body, cause):
    reply = cluster.http.post(path, json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
