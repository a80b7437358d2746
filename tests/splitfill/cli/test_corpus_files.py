"""`splitfill score` on files as pandas, `datasets`, spreadsheets and release 0.1 write them."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.deploy.commands import COMMAND, ROOT
from tests.support.clusters import in_process, wait_until
from tests.support.replies import assert_alike

TEXTS = ["the café, “naïve”; dog", 'a "quoted"\nsecond\tline', " NA ", "1e5"]
ROWS = [{"id": f"00{at}", "text": text} for at, text in enumerate(TEXTS)]
DATA = Path(__file__).parent / "data"


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    return path


def read(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    return list(map(json.loads, pa.input_stream(path).read().splitlines()))


def totals(rows):
    return [row["splitfill"].get("total_logprob") for row in rows]


def spreadsheet(encoding, delimiter, above="", quoting=csv.QUOTE_MINIMAL):
    def save(path):
        text = io.StringIO(above, newline="")
        text.seek(0, io.SEEK_END)
        rows = [["id", "text", ""], *([*row.values(), ""] for row in ROWS), ["", "", ""]]
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
        path.write_bytes(text.getvalue().encode(encoding))

    return save


def by_datasets(method, **options):
    def save(path):
        import datasets

        getattr(datasets.Dataset.from_list(ROWS), method)(str(path), **options)

    return save


@pytest.mark.parametrize(
    ("name", "save", "flags"),
    [
        ("a.jsonl.gz", lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True), ()),
        (
            "a.json.gz",
            lambda path: path.write_bytes(b"".join(gzip.compress(f"{json.dumps(r)}\n".encode()) for r in ROWS)),
            (),
        ),
        ("a.jsonl.zst", lambda path: write_lines(path, ROWS), ()),
        ("a.parquet", lambda path: pd.DataFrame(ROWS).astype({"id": "category"}).to_parquet(path), ()),
        ("a.csv.gz", lambda path: pd.DataFrame(ROWS).to_csv(path, index=False), ()),
        ("b.parquet", by_datasets("to_parquet"), ()),
        ("b.jsonl", by_datasets("to_json"), ()),
        ("b.tsv", by_datasets("to_csv", sep="\t"), ()),
        ("c.CSV", spreadsheet("utf-8-sig", ","), ()),
        ("c.csv", spreadsheet("cp1252", ";", "sep=;\r\n"), ("--encoding", "cp1252")),
        ("d.csv", spreadsheet("utf-8", ";", "My texts;;\r\n;;\r\n", csv.QUOTE_ALL), ()),
        ("c.tsv", spreadsheet("utf-16", "\t"), ()),
        ("c.txt", spreadsheet("utf-16", "\t"), ("--format", "tsv")),
    ],
)
def test_each_format_reads_like_clean_json_lines(score, tmp_path, name, save, flags):
    save(tmp_path / name)
    lines = score("-i", tmp_path / name, *flags).lines
    assert lines == score("-i", write_lines(tmp_path / "clean.jsonl", ROWS)).lines
    assert [{"id": line["id"], "text": line["text"]} for line in lines] == ROWS


def test_bad_rows_of_a_table_are_named_and_the_rest_go_on(score, tmp_path):
    rows = [
        b"id,text",
        b'1,"two\nlines"',
        b"2,a,b",
        b"3,caf\xe9",
        b'4,"so" he said',
        b'5,a 5" disk',
        b"6",
        b'7,"open',
        b"8,a",
    ]
    (path := tmp_path / "a.csv").write_bytes(b"\n".join(rows))
    run = score("-i", path, status=1)
    assert [line.get("text") for line in run.lines] == ["two\nlines", None, None, None, 'a 5" disk', None, None]
    for line, cause in ((4, "It has 3 cells"), (5, "The bytes"), (6, "A quote"), (8, "It has 1 cells"), (9, "A quote")):
        assert f"{path}: Line {line}: {cause}" in run.stderr
    assert run.lines[-1]["splitfill"]["input"] == '7,"open\n8,a'


def test_a_table_of_one_column_or_with_lists(score, tmp_path):
    (path := tmp_path / "a.csv").write_text('Text\nthe fox, the dog\n"a;b"\n')
    assert [line["Text"] for line in score("-i", path).lines] == ["the fox, the dog", "a;b"]
    path.write_text("id, text\n1, the fox\n")
    assert "Line 2: A space follows" in score("-i", path, status=1).stderr
    path.write_text('ids\n"[5, 6, 7]"\n5 6 7\n')
    good, bad = score("-i", path, status=1).lines
    assert (good["ids"], good["splitfill"]["scored_tokens"], "token ids" in bad["splitfill"]["error"]) == (
        "[5, 6, 7]",
        2,
        True,
    )


def test_parquet_keeps_its_columns_and_types(score, tmp_path):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the dog", "name": "x"}]
    columns = {
        "text": pa.array(["the fox", None, None], pa.large_string()),
        "messages": [None, chat, None],
        "when": pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 1, 2)] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
        "raw": [b"\xff"] * 3,
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "tags": pa.array([[(1, "x")]] * 3, pa.map_(pa.int8(), pa.string())),
        "stamps": pa.array([[1]] * 3, pa.list_(pa.timestamp("ns"))),
    }
    parquet.write_table(pa.table(columns), source := tmp_path / "in.parquet", row_group_size=2)
    assert f"{source}: Row 3: " in score("-i", source, "-o", tmp_path / "out.parquet", "--top-k", 2, status=1).stderr
    table, lines = parquet.read_table(tmp_path / "out.parquet"), score("-i", source, "--top-k", 2, status=1).lines
    assert table.drop_columns("splitfill").equals(parquet.read_table(source))
    for stored, line in zip(table["splitfill"].to_pylist(), lines, strict=True):
        stored["options"] = json.loads(stored["options"])
        assert {name: stored[name] for name in line["splitfill"]} == line["splitfill"]
    assert (lines[0]["price"], lines[0]["raw"], lines[0]["day"]) == ("1.10", "/w==", "2020-01-02")
    assert totals(lines[1:2]) == totals(score(input=json.dumps({"messages": chat})).lines)


def test_json_fields_become_parquet_columns(score, tmp_path):
    first = {"text": "a b", "n": 1, "mixed": 1, "empty": {}, "long": 2**62 + 1, "meta": {"a": 1}}
    rows = [first, {"text": "\ud800", "n": 1.5, "mixed": "x", "long": 0.5, "meta": {"b": "c"}}]
    run = score("-i", write_lines(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.parquet", status=1)
    assert parquet.read_table(tmp_path / "out.parquet").drop_columns("splitfill").to_pydict() == {
        "text": ["a b", "?"],
        "n": [1, 1.5],
        "mixed": ["1", "x"],
        "empty": ["{}", None],
        "long": [str(2**62 + 1), "0.5"],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "c"}],
    }
    assert "values of empty, long, mixed" in run.stderr


@pytest.fixture
def folder(tmp_path):
    write_lines(tmp_path / "in/a.jsonl.gz", ROWS[:1])
    write_lines(tmp_path / "in/b/a.jsonl", ROWS[1:2])
    pd.DataFrame(ROWS[2:3]).to_csv(tmp_path / "in/c.csv", index=False)
    pd.DataFrame(ROWS[3:]).to_parquet(tmp_path / "in/d.parquet")
    for name in ("README.md", "_SUCCESS", ".hidden.jsonl"):
        (tmp_path / "in" / name).write_text("no input")
    return tmp_path / "in"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def test_files_folders_and_globs(score, folder):
    def texts(*arguments):
        return [line["text"] for line in score(*arguments).lines]

    assert texts("-i", folder) == TEXTS
    assert texts("-i", folder / "d.parquet", "-i", folder / "c.csv", folder / "a.jsonl.gz") == [
        TEXTS[3],
        TEXTS[2],
        TEXTS[0],
    ]
    assert texts("-i", folder / "**/*.jsonl*") == TEXTS[:2]
    assert "has no JSON Lines" in score("-i", folder / "*.zst", status=1).stderr
    write_lines(folder / "e.jsonl", [{}])
    assert score("-i", folder, status=1).lines[-1]["splitfill"]["file"] == str(folder / "e.jsonl")


def test_a_folder_gets_a_file_for_each_input(score, folder):
    output, expected = folder / "scores", totals(score("-i", folder).lines)
    (folder / "b/cut.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a b"}\n' * 9)[:-9])
    assert "cut.jsonl.gz cannot be read" in score("-i", folder, "-o", output, status=1).stderr
    done = {name: data for name, data in files_in(output).items() if "partial" not in name}
    assert list(done) == ["a.jsonl.gz", "b/a.jsonl", "c.csv.jsonl", "d.parquet"]
    assert totals(row for name in done for row in read(output / name)) == expected
    write_lines(folder / "b/cut.jsonl.gz", [{"text": "a b"}] * 9)
    assert "Scored 13 of 13" in score("-i", folder, "-o", output).stderr
    assert files_in(output) == done | {"b/cut.jsonl.gz": (output / "b/cut.jsonl.gz").read_bytes()}
    assert "is the input" in score("-i", folder, "-o", folder, status=1).stderr


def test_shards_cover_everything_once(score, folder, tmp_path):
    score("-i", folder, "-o", tmp_path / "whole")
    parquet.write_table(pa.table({"ids": [[5, at] for at in range(8)]}), source := tmp_path / "a.parquet", 2)
    for index in range(3):
        score("-i", folder, "-o", tmp_path / "parts", "--shard", f"{index}/3")
        score("-i", source, "-o", part := tmp_path / f"{index}.parquet", "--shard", f"{index}/3")
        expected = score("-i", source).lines[index::3]
        assert ([row["ids"] for row in read(part)], totals(read(part))) == (
            [row["ids"] for row in expected],
            totals(expected),
        )
    assert files_in(tmp_path / "parts") == files_in(tmp_path / "whole")


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_a_finished_output_is_kept_extended_or_refused(score, cluster, tmp_path, suffix):
    source, output, whole = (
        write_lines(tmp_path / "in.jsonl", ROWS[:2]),
        tmp_path / f"out{suffix}",
        tmp_path / f"whole{suffix}",
    )
    output.touch(0o600)
    score("-i", source, "-o", output, "--per-token")
    before = files_in(tmp_path), cluster.status()["prompt_tokens"]
    assert "Scored 2 of 2" in score("-i", source, "-o", output, "--per-token").stderr
    for other in (["-i", source], ["a b", "--per-token"], ["-i", source, "--per-token", "--bos"]):
        assert "is not a result" in score(*other, "-o", output, status=1).stderr
    assert (files_in(tmp_path), cluster.status()["prompt_tokens"]) == before
    assert "after the 2 entries" in score("-i", write_lines(source, ROWS), "-o", output, "--per-token").stderr
    score("-i", source, "-o", whole, "--per-token")
    assert (output.read_bytes(), output.stat().st_mode & 0o777) == (whole.read_bytes(), 0o600)
    assert [row["text"] for row in read(output)] == TEXTS


@pytest.fixture(scope="module")
def named_tiny(tiny):
    with in_process(tiny("llama"), served_model_name="tiny", decode=0) as cluster:
        yield cluster


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.jsonl.gz", "out.csv"])
@pytest.mark.parametrize(("kind", "flags"), [("", ()), ("-per-token", ("--per-token", "--no-add-special-tokens"))])
def test_files_of_7b4f3c2_resume(splitfill, named_tiny, tmp_path, name, kind, flags):
    """That commit wrote plain JSON Lines, whatever the name."""
    old = (DATA / f"scored-by-7b4f3c2{kind}.jsonl").read_bytes().splitlines(keepends=True)
    (output := tmp_path / name).write_bytes(b"".join(old[:4]) + old[4][:-20])
    run = splitfill("score", "--url", named_tiny.http_url, "-i", DATA / "entries.jsonl", "-o", output, *flags, status=1)
    assert "after the 4 entries" in run.stderr and "Scored 5 of 6" in run.stderr and "bits" not in run.stderr
    new = output.read_bytes().splitlines(keepends=True)
    assert (new[:4], list(tmp_path.iterdir())) == (old[:4], [output])
    for ours, theirs in zip(map(json.loads, new[4:]), map(json.loads, old[4:]), strict=True):
        del theirs["splitfill"]["perplexity"]  # it multiplies rounding
        assert_alike({name: ours["splitfill"][name] for name in theirs["splitfill"]}, theirs["splitfill"])


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.parquet", "out"])
@pytest.mark.slow
def test_a_run_that_is_killed_at_random_ends_with_the_same_files(score, named_tiny, tmp_path, name):
    rng, source = random.Random(name), tmp_path / "in"
    rows = [{"id": at, "ids": rng.choices(range(1, 300), k=rng.randint(1, 40))} for at in range(240)]
    write_lines(source / "a.jsonl", rows[:80])
    write_lines(source / "b.jsonl.zst", rows[80:160])
    parquet.write_table(pa.Table.from_pylist(rows[160:]), source / "c.parquet")
    flags = ["--url", named_tiny.http_url, "-i", source, "--window", 16, "--per-token", "--concurrency", 2]
    for each in (calm := tmp_path / "calm", killed := tmp_path / "killed"):
        each.mkdir()
    score(*flags, "-o", calm / name)
    expected, tokens, unfinished = files_in(calm), named_tiny.status()["prompt_tokens"], 0
    for _ in range(4):
        tokens = named_tiny.status()["prompt_tokens"] + rng.randint(1, 1500)
        with subprocess.Popen([*COMMAND, "score", *map(str, flags), "-o", killed / name], cwd=ROOT) as run:
            wait_until(lambda: run.poll() is not None or named_tiny.status()["prompt_tokens"] >= tokens, 120)  # noqa: B023
            run.kill()
        visible = {each: data for each, data in files_in(killed).items() if not Path(each).name.startswith(".")}
        assert visible.items() <= expected.items()
        unfinished += visible != expected
    assert "already in the output" in score(*flags, "-o", killed / name).stderr
    assert unfinished and files_in(killed) == expected


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".parquet"])
def test_a_run_that_is_killed_while_it_packs_its_output(score, tmp_path, monkeypatch, suffix):
    source, output = write_lines(tmp_path / "in.jsonl", ROWS), tmp_path / "killed" / f"out{suffix}"
    output.parent.mkdir()
    snapshots, real = [], Path.replace

    def replace(path, target):
        snapshots.append(shutil.copytree(output.parent, tmp_path / "before"))
        (tmp_path / "before" / path.name).write_bytes(path.read_bytes()[:20])
        real(path, target)
        snapshots.append(shutil.copytree(output.parent, tmp_path / "after"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        score("-i", source, "-o", output)
    assert [(each / output.name).exists() for each in snapshots] == [False, True]
    for each in snapshots:
        assert "4 entries" in score("-i", source, "-o", each / output.name).stderr
        assert files_in(each) == files_in(output.parent)


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append({"tag": tag, "text": ""} | dict(attributes))

    def handle_data(self, data):
        self.found[-1:] = [each | {"text": each["text"] + data} for each in self.found[-1:]]


def test_the_page_shows_texts_as_text_with_their_scores(score, cluster, tmp_path):
    hostile = '<script>alert(1)</script><img src="x"> &amp; $sections \'"'
    rows = [
        {"text": hostile},
        {"context": hostile, "continuations": [hostile]},
        {"messages": [{"role": hostile, "content": "a"}, {"role": "assistant"}]},
    ]
    source = write_lines(tmp_path / "<i>.jsonl", [*rows, *[{"text": "a b"}] * 300])
    for page in ("first.html", "resumed.html"):
        score("-i", source, "-o", tmp_path / "out.jsonl", "--html", tmp_path / page, "--window", 8, status=1)
    text = (tmp_path / "first.html").read_text()
    assert text == (tmp_path / "resumed.html").read_text() and "The first 300 of 303 entries" in text
    assert "top_ids" not in (tmp_path / "out.jsonl").read_text()
    found = Elements(text).found
    assert {each["tag"] for each in found} == {"html", "meta", "title", "style", "h1", "h2", "p", "span", "section"}
    start, stop = [at for at, each in enumerate(found) if each["tag"] == "section"][:2]
    spans = [each for each in found[start:stop] if each["tag"] == "span"]
    assert "".join(span["text"] for span in spans).removesuffix("\n") == hostile
    scores = cluster.client.score_document(hostile, window=8, per_token=True, top_k=5, top_texts=True)
    for span, logprob, names in zip(spans[1:], scores.logprobs[1:], scores.top_texts[1:], strict=True):
        first, _, *others = span["data-tip"].split("\n")
        assert first.endswith(f"logprob {logprob:.2f}")
        assert [line.split("%  ", 1)[1] for line in others] == list(map(repr, names))
