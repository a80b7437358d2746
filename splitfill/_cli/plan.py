"""`splitfill plan`."""

import contextlib
import itertools
import json
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from rich.table import Table

from splitfill._cli.layouts import Chooser, Layout
from splitfill._cli.terminal import escaped, stdout
from splitfill._launch.child import MODULES, invocation
from splitfill.errors import InvalidRequestError, SplitfillError, StartupError
from splitfill.settings import MOST_RANKS, SIZING_SETTINGS, Assignment, Settings

# Without --max-model-len, a layout must hold a sequence of this length, or else the model's longest.
_USUAL_TOKENS = 32768
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 1 << 20, "gib": 1 << 30}


def bytes_of(size: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*", size.lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise InvalidRequestError(f"--card-memory is {size!r}. Give a size with its unit, such as 141GB or 81559MiB.")
    return round(float(match[1]) * _UNITS[match[2]])


@contextlib.contextmanager
def _sizing(role: str, settings: Settings) -> Iterator[Callable[..., Any]]:
    """Calls the methods of a worker's `Planner`, in a process of its own since it needs torch."""
    command, environment = invocation(f"{MODULES[role]}.sizing", Assignment(settings, ""))
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:

        @cache
        def ask(method: str, *arguments: Any) -> Any:
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):  # it has already said why it ended
                child.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            if not (line := child.stdout.readline()):
                raise SplitfillError(f"The sizing of {role} exited with status {child.wait()}.")
            if "error" in (reply := json.loads(line)):
                raise StartupError(reply["error"])
            return reply["answer"]

        try:
            yield ask
        finally:
            child.kill()


def make_plan(settings: Settings, cards: int, card_bytes: int, generates: bool) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        roles = ["prefill", "decode"] if generates else ["prefill"]
        sizing = {role: stack.enter_context(_sizing(role, settings)) for role in roles}
        return plan_with(sizing, settings, cards, card_bytes)


def plan_with(sizing: dict[str, Callable[..., Any]], settings: Settings, cards: int, card_bytes: int) -> dict[str, Any]:
    model, generates = sizing["prefill"]("describe"), "decode" in sizing
    wanted = settings.max_model_len or min(model["longest"], _USUAL_TOKENS)

    def fit(role: str, layout: Layout, sharers: int = 1) -> Any:
        return sizing[role]("fit", layout.groups[role][1], layout.shard_weights, card_bytes, sharers, layout.decode)

    def holds(role: str, layout: Layout, sharers: int = 1) -> bool:
        return (tokens := fit(role, layout, sharers)["kv_tokens"]) is None or tokens >= wanted

    chooser, notes, sharers = Chooser(holds, model["divisible"]), [], 1
    least = chooser.smallest(generates)
    if generates and cards == 1 and all(holds(role, Layout(), 2) for role in sizing):
        layout, sharers = Layout(), 2
        notes.append("Prefill and decode share the card.")
    else:
        if generates and (not least or least.processes > cards):
            needs = f"needs {least.processes} cards" if least else "fits no number of these cards"
            notes.append(f"This layout only scores. Generating {needs}, since decode has its own copy of the weights.")
            least = chooser.smallest(generates=False)
        if not least or least.processes > cards:
            widest = Layout(cp=min(cards, MOST_RANKS), decode=0, shard_weights=model["divisible"])
            raise StartupError(_why_none(settings, widest, fit("prefill", widest), wanted, least))
        layout = chooser.filled(least, cards)

    workers = {
        role: {
            "count": count,
            "weights_bytes": sizing[role]("weights", ranks, layout.shard_weights, layout.decode),
            "kv_tokens": fit(role, layout, sharers)["kv_tokens"],
        }
        for role, (count, ranks) in layout.groups.items()
    }
    pools = [worker["kv_tokens"] for worker in workers.values()]
    if None in pools:
        notes.append("This family runs on transformers' layers, so its KV is known only once it has weights.")
    return {
        "command": ["splitfill", "serve", settings.model, *layout.flags, *_flags(settings)],
        "workers": workers,
        "longest_tokens": None if None in pools else min(model["longest"], *pools),
        "notes": notes,
    }


def _why_none(settings: Settings, widest: Layout, fit: dict[str, Any], wanted: int, least: Layout | None) -> str:
    weights, allowed = fit["weights_bytes"], fit["allowed_bytes"]
    cause = f"a rank's weights take {_gb(weights)} of the {_gb(allowed)} that it may use"
    if weights < allowed:
        cause += f", which leaves KV for {fit['kv_tokens']:,} tokens, not {wanted:,}"
    remedies = [f"use {least.processes} cards" if least else "use larger cards or a quantised checkpoint"]
    remedies += ["lower --max-model-len"] if fit["kv_tokens"] else []
    whole = "" if widest.shard_weights else " Its family cannot divide its weights."
    return (
        f"{settings.model} does not fit {widest.cp} card(s) of this size: {cause}.{whole} "
        f"To score with it, {', or '.join(remedies)}."
    )


def _flags(settings: Settings) -> Iterator[str]:
    for name in SIZING_SETTINGS:
        if (value := getattr(settings, name)) != getattr(Settings, name):
            flag = name.replace("_", "-")
            yield from [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]


def show(plan: dict[str, Any]) -> None:
    table = Table("Worker", "Count", "Ranks", "Weights of each rank", "KV tokens", box=None)
    for role, worker in plan["workers"].items():
        sizes, tokens = list(map(_gb, worker["weights_bytes"])), worker["kv_tokens"]
        runs = [(size, len(list(run))) for size, run in itertools.groupby(sizes)]
        weights = ", ".join(size if count == 1 or len(runs) == 1 else f"{count} × {size}" for size, count in runs)
        pool = f"{tokens:,} {'a group' if role == 'prefill' else 'a rank'}" if tokens else "unknown"
        table.add_row(role, str(worker["count"]), str(len(sizes)), weights, pool)
    stdout.print(table, soft_wrap=False)
    if longest := plan["longest_tokens"]:
        stdout.print(f"Longest sequence: {longest:,} tokens.")
    for note in plan["notes"]:
        stdout.print(note)
    stdout.print(f"\n{escaped(shlex.join(plan['command']))}", style="bold")


def _gb(count: int) -> str:
    return f"{max(0, count) / 1e9:,.{1 if count >= 10**10 else 2}f} GB"
