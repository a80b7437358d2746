"""Sweeps ranks and prompt lengths, checks the scores against the smallest group's, and draws the plot.

python -m benchmarks.context_parallel --ranks 2 --lengths 1024 4096 --json cp.json --plot cp.png
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from benchmarks.context_parallel import clusters
from benchmarks.context_parallel.report import Turn, draw, print_tables, summarize
from splitfill import Sampling, ScoreOptions, Settings, SplitfillError

_CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("context_parallel", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--random-weights", action="store_true")
    add("--device", choices=_CHUNK_TOKENS, default="cpu")
    add("--ranks", type=int, nargs="+", default=[2], help="group sizes; 1 is added unless weights are sharded")
    add("--shard-weights", action="store_true", help="divide the feed-forward weights among each group's ranks")
    add("--lengths", type=int, nargs="+", default=[1024, 2048, 4096], help="prompt lengths in tokens")
    add("--rounds", type=int, default=3, help="each starts every group size anew, so that sizes alternate")
    add("--cores", type=int, default=1, help="for each rank")
    add("--chunk-tokens", type=int, help="for each rank and step; default: 1024, or 8192 on cards")
    add("--decode", action="store_true", help="ship the KV to a decode worker, which sends the first token")
    add("--decode-ranks", type=int, default=1, help="of that worker")
    # Scores have the same bits in every group, unless dense layers are sharded.
    add("--tolerance", type=float, default=1e-3, help="for scores; a sharded dense model in 16 bits needs more")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ray", nargs="?", const="local", metavar="ADDRESS")
    where.add_argument("--hosts", nargs="+", help="one for each prefill rank, then one for each decode rank")
    add("--shell", default="ssh {host}", help="runs its last argument on one of --hosts")
    add("--program", default="splitfill", help="the command on those hosts")
    add("--json", type=Path, help="every turn's figures go here")
    add("--append", action="store_true", help="keep the turns that --json already holds; try it with --rounds 0")
    add("--plot", type=Path)
    arguments = parser.parse_args()
    counts = *arguments.ranks, arguments.decode_ranks, arguments.cores, arguments.chunk_tokens or 1
    if min(counts) < 1 or min(arguments.lengths) < 2:
        parser.error("--ranks, --decode-ranks, --cores and --chunk-tokens start at 1, and --lengths at 2")
    if arguments.decode_ranks > 1 and not arguments.decode:
        parser.error("--decode-ranks needs --decode")
    if not arguments.shard_weights:  # a sharded model may not fit one rank
        arguments.ranks.append(1)
    if (arguments.append and not arguments.json) or (arguments.rounds < 1 and not arguments.append):
        parser.error("--append needs --json, and --rounds 0 needs both")
    return arguments


def start(arguments: argparse.Namespace, settings: Settings) -> AbstractContextManager[clusters.Server]:
    if arguments.hosts:
        return clusters.on_hosts(settings, arguments.cores, arguments.hosts, arguments.shell, arguments.program)
    if arguments.ray:
        return clusters.on_ray(settings, arguments.cores, arguments.ray)
    return clusters.on_this_host(settings, arguments.cores)


def run_round(arguments: argparse.Namespace, seed: int) -> Iterator[Turn]:
    chunk_tokens = arguments.chunk_tokens or _CHUNK_TOKENS[arguments.device]
    sampling = Sampling(max_tokens=1 + arguments.decode, temperature=0, ignore_eos=True)
    on_fewest_ranks = {}
    for ranks in sorted(set(arguments.ranks)):
        settings = Settings(
            arguments.model,
            port=0,
            grpc_port=0,
            cp=ranks,
            decode=int(arguments.decode),
            decode_ranks=arguments.decode_ranks,
            shard_weights=arguments.shard_weights,
            chunk_tokens=chunk_tokens * ranks,
            kv_tokens=max(arguments.lengths) + 2 * arguments.decode,
            device=arguments.device,
            random_weights=arguments.random_weights,
            prefix_cache=False,
        )
        with start(arguments, settings) as server:
            vocab_size = server.client.describe().vocab_size
            warm_up = [1] * min(max(arguments.lengths), settings.chunk_tokens or 0)
            first_token(server, warm_up, sampling)
            for length in arguments.lengths:
                prompt = np.random.default_rng([seed, length]).integers(0, vocab_size, length).tolist()
                before = settled_work(server)
                seconds, scores = first_token(server, prompt, sampling)
                after, group = settled_work(server), server.group()
                work = [
                    {name: new[name] - old[name] for name in new} | {"pool_bytes": new["pool_bytes"]}
                    for old, new in zip(before, after, strict=True)
                ]
                print(f"{ranks} rank(s), {length} tokens: {seconds:.3f} s", file=sys.stderr)
                yield Turn(
                    ranks=ranks,
                    tokens=length,
                    first_token_s=seconds,
                    score_error=float(np.abs(scores - on_fewest_ranks.setdefault(length, scores)).max()),
                    chunk_tokens=chunk_tokens,
                    page_slots=group["kv_page_tokens"] // ranks,
                    token_bytes=group["kv_bytes_per_token"],
                    work=work,
                    shard_weights=arguments.shard_weights,
                )


def first_token(server: clusters.Server, prompt: list[int], sampling: Sampling) -> tuple[float, np.ndarray]:
    """The time until the first token and every score of the prompt have come, and those scores with their top 5."""
    scores, has_token, seconds, began = [], False, 0.0, time.perf_counter()
    for update in server.client.stream(prompt, sampling, prompt_scores=ScoreOptions(top_k=5), return_text=False):
        if update.prompt_scores is not None:
            scores.append(np.column_stack([update.prompt_scores.logprobs, update.prompt_scores.top_logprobs]))
        has_token |= bool(update.choices)
        if not seconds and has_token and sum(map(len, scores)) == len(prompt):
            seconds = time.perf_counter() - began
    return seconds, np.concatenate(scores)[1:]


def settled_work(server: clusters.Server) -> list[dict[str, float]]:
    """Results reach the router before the ranks' reports on them do."""
    deadline = time.monotonic() + 60
    while (group := server.group())["running"] or group["kv_pages_used"] or not group["ranks"]:
        if time.monotonic() > deadline:
            raise SplitfillError(f"The prefill group did not come to rest: {group}")
        time.sleep(0.05)
    time.sleep(0.6)  # a heartbeat
    return list(server.group()["ranks"])


def main() -> None:
    arguments = parse_arguments()
    turns = []
    if arguments.append and arguments.json.exists():
        turns = [Turn(**turn) for turn in json.loads(arguments.json.read_text())]
    if arguments.rounds and any(turn.shard_weights != arguments.shard_weights for turn in turns):
        raise SplitfillError(f"{arguments.json} differs from this sweep in --shard-weights. Give another --json.")
    for _ in range(arguments.rounds):
        turns += run_round(arguments, seed=len(turns))
        if arguments.json:
            arguments.json.write_text("[\n" + ",\n".join(json.dumps(turn._asdict()) for turn in turns) + "\n]\n")
    rows = summarize(turns)
    print_tables(rows)
    if arguments.plot:
        draw(rows, arguments.plot)
    if not all(turn.score_error <= arguments.tolerance for turn in turns):
        raise SplitfillError(f"Some scores differ from the smallest group's by more than {arguments.tolerance}.")


if __name__ == "__main__":
    try:
        main()
    except (SplitfillError, OSError) as error:
        sys.exit(f"Error: {error}")
