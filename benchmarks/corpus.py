"""`splitfill score` against the server's own rate, and its memory as a file grows.

python -m benchmarks.corpus rate [MODEL]
python -m benchmarks.corpus memory TINY_MODEL

The server's own rate is that of the same windows as token ids, all sent at once by `Client.score_batch`. The command is
timed from its start to its exit. The two take turns, and the prefix cache is emptied before each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

from benchmarks.texts import PROSE
from splitfill import Client, LocalCluster, ScoreOptions, Settings

WORDS = " ".join(PROSE).split()


def documents(seed):
    """Of log-normal length, as in web corpora: half have under 150 words, and one in twenty has over 1,000."""
    rng = np.random.default_rng(seed)
    while True:
        yield " ".join(rng.choice(WORDS, int(min(2 + rng.lognormal(5, 1.2), 4000))))


def command(address, *arguments):
    return [sys.executable, "-m", "splitfill", "score", "--url", f"grpc://{address}", *map(str, arguments)]


def windows(ids, size):
    """lm-eval's rolling ones: each as its tokens, and the first position that it scores."""
    for first in range(1, len(ids), size):
        start = max(0, min(first + size, len(ids)) - size - 1)
        yield ids[start : first + size], first - start


def own_seconds(client, jobs):
    calls = [([ids], first) for ids, first in jobs if first > 1]
    whole = [ids for ids, first in jobs if first == 1]
    calls += [(whole[at : at + 1024], 1) for at in range(0, len(whole), 1024)]
    started = time.perf_counter()
    with ThreadPoolExecutor(min(256, len(calls))) as threads:
        list(threads.map(lambda call: client.score_batch(call[0], ScoreOptions(start=call[1])), calls[::-1]))
    return time.perf_counter() - started


def rate(cluster, client, folder, seconds, rounds):
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(cluster.settings.model).backend_tokenizer.encode
    size, source = min(1024, client.describe().max_model_len - 1), documents(0)

    def corpus(tokens):
        texts, jobs = [], []
        while tokens > 0:
            texts.append(next(source))
            jobs += windows(ids := encode(texts[-1]).ids, size)
            tokens -= len(ids)
        return texts, jobs, sum(len(ids) - first for ids, first in jobs)

    tokens, took_s = 1000, 0
    while took_s < 2:  # warms the server, and finds how much it does in the time
        _, jobs, count = corpus(tokens := 2 * tokens)
        took_s = own_seconds(client, jobs)
    texts, jobs, count = corpus(count / took_s * seconds)
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    print(f"{len(texts)} documents, {len(jobs)} windows of up to {size} tokens, {count} scored tokens")

    def cli_seconds():
        (output := folder / "out.jsonl").unlink(missing_ok=True)
        started = time.perf_counter()
        subprocess.run(
            command(cluster.grpc_address, "-i", folder / "in.jsonl", "-o", output, "--window", size),
            check=True,
            stderr=subprocess.DEVNULL,
        )
        took_s = time.perf_counter() - started
        assert sum(json.loads(line)["splitfill"]["scored_tokens"] for line in output.open()) == count
        return took_s

    sides, totals = {"server": lambda: own_seconds(client, jobs), "command": cli_seconds}, {"server": 0, "command": 0}
    for turn in range(rounds):
        for name in sorted(sides, reverse=turn % 2 == 0):
            client.flush_cache()
            totals[name] += (took_s := sides[name]())
            print(
                f"{name:8} {count / took_s:9.0f} tokens/s in {took_s:.1f} s, load {os.getloadavg()[0]:.1f}", flush=True
            )
    print(f"The command reaches {totals['server'] / totals['command']:.1%} of the server's rate.")


def memory(address, folder, counts, suffixes):
    rng = np.random.default_rng(0)
    for count in counts:
        texts = [f"{a} {b}" for a, b in rng.choice(WORDS, (count, 2)).tolist()]
        table = pa.table({"id": range(count), "text": texts})
        for suffix in suffixes:
            source, output = folder / f"in{count}{suffix}", folder / f"out{count}{suffix}"
            if suffix == ".parquet":
                parquet.write_table(table, source)
            else:
                with pa.output_stream(source) as file:
                    file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
            started, peak_kib = time.perf_counter(), 0
            process = psutil.Popen(command(address, "-i", source, "-o", output), stderr=subprocess.DEVNULL)
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peak_kib = max([peak_kib, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
                time.sleep(0.05)
            assert process.returncode == 0
            print(
                f"{suffix:10} {count:9} rows: peak {peak_kib / 1024:.0f} MiB, {time.perf_counter() - started:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["rate", "memory"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=35, help="of each side in a round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--suffixes", nargs="+", default=[".jsonl.gz", ".parquet"])
    asked = parser.parse_args()
    settings = Settings(asked.model, grpc_port=0, http=False, decode=0, kv_tokens=16384)
    with (
        LocalCluster(settings) as cluster,
        Client(cluster.grpc_address) as client,
        tempfile.TemporaryDirectory() as name,
    ):
        if asked.what == "rate":
            rate(cluster, client, Path(name), asked.seconds, asked.rounds)
        else:
            memory(cluster.grpc_address, Path(name), asked.rows, asked.suffixes)
