import fcntl
import gzip
import itertools
import json
import math

import pytest

from splitfill import OverloadedError, UnavailableError, _pipeline
from splitfill._rows import Options
from tests.support.checkpoints import MAX_LEN, byte_level_tokenizer
from tests.support.oracle import random_prompt
from tests.support.replies import assert_alike, true_logprobs, true_scores

TEXTS = ["the quick brown fox", "naïve 東京 🦊\u2028and on", "  [b]hello[/b], world  "]


def ids(text):
    return byte_level_tokenizer().encode(text).ids


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl"
    lines = [json.dumps({"id": index, "ids": random_prompt(60 - 5 * index, 11)}) for index in range(10)]
    path.write_text("\n".join([*lines[:4], "{broken", *lines[4:]]))
    return path


def test_a_text(score, cluster):
    (line,) = score(TEXTS[1], "--top-k", 2).lines
    result, expected = line["splitfill"], true_scores(cluster.model, ids(TEXTS[1]))
    assert line["text"] == "".join(result["tokens"]) == TEXTS[1]
    assert_alike(result["logprobs"], expected)
    assert_alike(math.log(result["perplexity"]), -sum(expected[1:]) / result["scored_tokens"])
    likeliest = true_logprobs(cluster.model, ids(TEXTS[1]))[1:-1].argmax(1)
    assert [row[0] for row in result["top_ids"][1:]] == likeliest.tolist()


def test_one_token_has_no_perplexity(score):
    assert score("a").lines[0]["splitfill"]["perplexity"] is None


def test_each_kind_of_entry_keeps_its_fields_to_the_letter(score, cluster):
    kept = '{"big": 123456789012345678901234567890, "price": 1.10, "text": "the dog"'
    entries = [{"token_ids": [5, 6, 7]}, {"context": "the lazy", "continuations": [" dog", [9, 10]]}]
    result = score("--per-token", input="\n".join([kept + "}", *map(json.dumps, entries)]))
    assert result.stdout.startswith(kept + ',"splitfill":')
    _, of_ids, choice = (line["splitfill"] for line in result.lines)
    assert_alike(of_ids["logprobs"], true_scores(cluster.model, [5, 6, 7]))
    context = ids("the lazy")
    expected = [true_scores(cluster.model, context + own)[len(context) :] for own in (ids(" dog"), [9, 10])]
    assert_alike([each["logprobs"] for each in choice["continuations"]], expected)
    assert choice["best"] == int(sum(expected[1]) > sum(expected[0]))


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n\n \n"), ("utf-32", "\r"), ("utf-8", "\n\ufeff")],
)
def test_how_a_file_was_saved_changes_nothing(score, tmp_path, as_json, encoding, newline):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS] if as_json else TEXTS
    (tmp_path / "saved").write_bytes(newline.join(["", *lines, ""]).encode(encoding))
    saved = score("-i", tmp_path / "saved").lines
    assert [line["text"] for line in saved] == TEXTS
    assert_alike(saved, score(input="\n".join(lines)).lines)


def test_the_whole_input_as_one_text(score):
    assert [line["text"] for line in score("--format", "whole", input="one\r\n\r\ntwo").lines] == ["one\n\ntwo"]


def test_bad_lines_are_reported_and_the_rest_go_on(score):
    bad = {
        b'{"text": "caf\xe9"}': "--encoding",
        b'{"text": ': "not valid JSON",
        b"[1]": "not a JSON object",
        b"{}": "--input-field",
        b'{"text": "a", "ids": [1]}': "text and ids",
        b'{"text": 5}': "must be a string",
        b'{"text": ""}': "empty",
        b'{"text": "\\ud800"}': "valid Unicode",
        b'{"ids": [99999]}': "outside the vocabulary",
        b'{"continuations": ["a"]}': "context must be",
        b'{"text": "a", "splitfill": 1}': "--output-field",
        b'{"text": null}': "text is null",
        b'{"completion": "a"}': "--prompt-field",
        b'{"messages": "a"}': "list of objects",
        json.dumps({"context": [1] * MAX_LEN, "continuations": ["a"]}).encode(): "--max-model-len",
    }
    result = score(input=b"\n".join([b'{"text": "first"}', b"", *bad, b'{"text": "last"}']), status=1)
    first, *errors, last = (line["splitfill"] for line in result.lines)
    assert min(first["perplexity"], last["perplexity"]) > 1
    for number, (error, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert (error["line"], cause in error["error"]) == (number, True)
        assert f"Line {number}: {error['error']}" in result.stderr
    assert errors[1]["input"] == '{"text": '


def test_other_fields_and_encodings_by_name(score):
    options = "--encoding", "cp1252", "--input-field", "body", "--output-field", "second"
    (line,) = score(*options, input='{"body": "café", "splitfill": 1}'.encode("cp1252")).lines
    assert (line["body"], line["splitfill"], line["second"]["scored_tokens"]) == ("café", 1, len(ids("café")) - 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[\n {"text": "a"}\n]', "one JSON document"),
        ("a.csv", b"id,body\n1,a", "no column text"),
        ("a.csv", b"text,text\n1,a", "two columns"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1\x15 and no more", "cut short"),
        ("a.xlsx", b"PK\x03\x04", "zip"),
        ("a.txt", b"\n", "is empty"),
        ("a.txt", None, "No such file"),
    ],
)
def test_a_file_of_another_kind_is_refused(score, tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    assert cause in score("-i", tmp_path / name, "-o", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_a_rerun_goes_on_from_wherever_the_output_ends(score, cluster, corpus, tmp_path):
    output = tmp_path / "out.jsonl"
    score("-i", corpus, "-o", output, status=1)
    whole = output.read_bytes()
    lines = whole.splitlines(keepends=True)
    assert [json.loads(line).get("id") for line in lines] == [0, 1, 2, 3, None, 4, 5, 6, 7, 8, 9]
    for kept, torn in ((0, 5), (3, 0), (6, len(lines[6]) - 1), (11, 0)):
        size, before = len(b"".join(lines[:kept])), cluster.status()["prompt_tokens"]
        output.write_bytes(whole[: size + torn])
        assert "Scored 10 of 11" in score("-i", corpus, "-o", output, status=1).stderr
        assert output.read_bytes().startswith(whole[:size])
        assert_alike(*([rounded(line) for line in each.splitlines()] for each in (output.read_bytes(), whole)))
        rest = sum(len(json.loads(line).get("ids", ())) for line in lines[kept:])
        assert cluster.status()["prompt_tokens"] - before == rest


def rounded(line):
    """Without the perplexity, in which rounding is multiplied."""
    entry = json.loads(line)
    entry["splitfill"].pop("perplexity", None)
    return entry


def test_a_lost_server_stops_the_run_and_a_rerun_finishes_it(score, corpus, tmp_path, monkeypatch):
    real, output = _pipeline.results_of, tmp_path / "out.jsonl"

    def failing(client, rows, options):
        if any(row["id"] == 2 for row in rows):
            raise UnavailableError("The server is gone.")
        return real(client, rows, options)

    with monkeypatch.context() as patch:
        patch.setattr(_pipeline, "results_of", failing)
        assert "The server is gone" in score("-i", corpus, "-o", output, "--concurrency", 2, status=1).stderr
    assert not output.exists()
    rerun = score("-i", corpus, "-o", output, status=1).stderr
    assert "after the 2 entries" in rerun and "Scored 10 of 11" in rerun


def test_a_full_server_is_tried_again(score, corpus, monkeypatch):
    expected, real, calls = score("-i", corpus, status=1).lines, _pipeline.results_of, itertools.count()

    def full(*arguments):
        if next(calls) < 3:
            raise OverloadedError("The queue is full.")
        return real(*arguments)

    monkeypatch.setattr(_pipeline, "results_of", full)
    assert score("-i", corpus, status=1).lines == expected


def test_an_output_that_is_not_this_runs_is_left_alone(score, corpus, tmp_path):
    output = tmp_path / "out.jsonl"
    score("-i", corpus, "-o", output, status=1)
    before = output.read_bytes(), corpus.read_bytes()
    assert "Line 1 of" in score("another text", "-o", output, status=1).stderr
    assert "Line 1 of" in score("-i", corpus, "-o", output, "--per-token", status=1).stderr
    assert "is the input" in score("-i", corpus, "-o", corpus, status=1).stderr
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in score("-i", corpus, "-o", output, status=1).stderr
    assert (output.read_bytes(), corpus.read_bytes()) == before
    score("a b", "-o", tmp_path / "tokens.jsonl", "--per-token")
    assert "Line 1 of" in score("a b", "-o", tmp_path / "tokens.jsonl", status=1).stderr
    output.write_text("my notes, without a line end")
    score("-i", corpus, "-o", output, status=1)
    assert output.read_text() == "my notes, without a line end"


def test_only_a_window_of_the_input_is_held(cluster):
    numbers = itertools.count()
    results = _pipeline.scored(cluster.client, (_pipeline.Work(at, {"text": "a b"}, 3) for at in numbers), Options(), 4)
    assert [key for key, _ in itertools.islice(results, 20)] == list(range(20))
    results.close()
    assert next(numbers) <= 20 + 4 * 4


def test_a_context_that_ends_in_a_space_gets_one_warning(score):
    line = json.dumps({"context": "the lazy ", "continuations": ["dog"]})
    assert score(input=f"{line}\n{line}").stderr.count("ends in a space") == 1
    assert "ends in a space" not in score(input=line.replace("lazy ", "lazy")).stderr


def test_windows_chats_and_completions_have_the_clients_scores(score, cluster):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the world"}]
    documents = [TEXTS[1] * 3, {"messages": chat}, {"prompt": "the lazy", "completion": " dog"}]
    rows = [{"text": documents[0], "messages": chat}, documents[1] | {"prompt": "hello"}, documents[2]]
    run = score("--window", 8, "--stride", 3, "--bos", "--per-token", input="\n".join(map(json.dumps, rows)))
    expected = cluster.client.score_documents(documents, window=8, stride=3, bos=True, per_token=True)
    for line, scores in zip(run.lines, expected, strict=True):
        assert line["splitfill"]["logprobs"] == [
            None if math.isnan(each) else each for each in scores.logprobs.tolist()
        ]
        assert_alike(
            [line["splitfill"][name] for name in ("bytes", "bits_per_byte")], [scores.bytes, scores.bits_per_byte]
        )
    total, size = sum(each.total_logprob for each in expected), sum(each.bytes for each in expected)
    assert f"{-total / size / math.log(2):.4f} bits per byte over {size} bytes" in run.stderr
    (named,) = score("--prompt-field", "q", "--input-field", "a", input='{"q": "the lazy", "a": " dog"}').lines
    assert named["splitfill"]["bytes"] == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--window", MAX_LEN + 1], "window is"),
        (["--window", 4, "--stride", 5], "stride is"),
        (["--shard", "2/2"], "from 0 to"),
        (["-o", "out.parquet.gz"], "End its name"),
        (["-o", "folder/"], "needs files"),
        (["-o", "missing/out.jsonl"], "No such file"),
        (["-o", "same", "--html", "same"], "--html is"),
    ],
)
def test_bad_flags_are_refused_and_write_nothing(score, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in score("a b", *arguments, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_an_encoding_that_the_input_does_not_have(score):
    assert "Drop --encoding" in score("--encoding", "utf-16", input="the lazy dog", status=1).stderr


def test_a_dash_is_standard_output(score, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (line,) = score(TEXTS[0], "--output", "-").lines
    assert (line["text"], list(tmp_path.iterdir())) == (TEXTS[0], [])


def test_a_name_of_another_format_gets_json_lines_and_a_warning(score, tmp_path):
    assert "JSON Lines" in " ".join(score("a b", "-o", tmp_path / "out.csv").stderr.split())
    assert json.loads((tmp_path / "out.csv").read_text())["text"] == "a b"
