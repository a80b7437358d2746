"""`splitfill status`."""

from typing import Any

from rich.table import Table

from splitfill._cli.terminal import escaped, stdout


def show(status: dict[str, Any]) -> None:
    state, colour = ("ready", "green") if status["ready"] else ("not ready", "red")
    stdout.print(f"{escaped(status['model'])} is {state}", style=f"bold {colour}")
    table = Table("Worker", "Address", "Ranks", "Running", "Waiting", "KV used", "Cached", "KV tokens", box=None)
    for worker in status["workers"]:
        pages, ranks = worker["kv_pages_total"], len(worker["pids"])
        # A decode worker has a pool on each rank, and reports the fullest.
        pools = f"{ranks} × " if worker["role"] == "decode" and ranks > 1 else ""
        table.add_row(
            escaped(worker["role"]),
            escaped(worker["address"]),
            *map(str, (ranks, worker["running"], worker["waiting"])),
            _share(worker["kv_pages_used"], pages),
            _share(worker["kv_pages_cached"], pages),
            f"{pools}{pages * worker['kv_page_tokens']:,}",
            style="red" if worker["problem"] else None,
        )
    stdout.print(table, soft_wrap=False)
    for worker in status["workers"]:
        if problem := worker["problem"] or (worker["draining"] and "draining"):
            stdout.print(escaped(f"{worker['role']} at {worker['address']}: {problem}"), style="red")
    cached, prompt = status["cached_tokens"], status["prompt_tokens"]
    stdout.print(f"Open prompts: {status['requests']:,}")
    stdout.print(f"Cache hits: {cached:,} of {prompt:,} prompt tokens ({_share(cached, prompt)})")
    if needed := (saved := status.get("kv_saved_bytes", 0)) + status.get("kv_transfer_bytes", 0):
        stdout.print(f"KV that decode already had: {saved:,} of {needed:,} bytes ({_share(saved, needed)})")
    stdout.print(f"Output tokens: {status['output_tokens']:,}")
    stdout.print(f"Retractions: {status['retractions']:,}. Workers lost: {status['worker_losses']:,}.")


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
