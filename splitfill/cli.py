"""The `splitfill` command. Each command imports what it needs as it runs, which keeps --help quick."""

import inspect
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import Field, fields
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from splitfill._cli.foreign_flags import advice
from splitfill._launch.local import LOG_FORMAT, LocalCluster
from splitfill.errors import InvalidRequestError, SplitfillError, StartupError
from splitfill.settings import SIZING_SETTINGS, RaySettings, RoleSettings, Settings, flags_of, variable_of

# Rich would take longer to lay out the help than all else does.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_Command = Callable[..., None]
_Url = Annotated[
    str | None,
    Option(help="http://HOST:PORT or grpc://HOST:PORT. Default: http://127.0.0.1:8000."),
]
_Model = Annotated[str | None, Option(help="Start a server for this hub name or folder.")]
_ApiKey = Annotated[str | None, Option(help="The server's key.", envvar="SPLITFILL_API_KEY")]
_TlsCa = Annotated[str | None, Option(help="PEM certificate of an authority to trust for the server.")]
_ModelArgument = Annotated[
    str, Argument(metavar="MODEL", envvar=variable_of("model"), help="A name on the Hugging Face hub, or a folder.")
]
_MODEL_FLAGS = [
    flag
    for flag in fields(Settings)
    if flag.name in ("cp", "device", "dtype", "revision", "max_model_len", "kv_tokens", "decode_ranks", "shard_weights")
]
# `verify` keeps its cluster to itself: on free ports of loopback.
_API_FLAGS = ("host", "port", "grpc_port", "http", "api_key", "tls_cert", "tls_key")
_VARIABLES = "Each flag can also be a variable: --drain-timeout is SPLITFILL_DRAIN_TIMEOUT."


@app.callback()
def main() -> None:
    """An LLM server for log-probabilities."""
    for name, value in list(os.environ.items()):
        # Kubernetes sets SPLITFILL_PORT=tcp://... in every pod beside a Service named splitfill.
        if name.startswith(variable_of("")) and name.endswith("_PORT") and value.startswith("tcp://"):
            del os.environ[name]


def _takes_settings(flags: list[Field[Any]], variables: bool = True) -> Callable[[_Command], _Command]:
    """In place of its **flags, the command gets a flag for each of these settings."""

    def with_flags(command: _Command) -> _Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for flag in flags:
            variable = variable_of(flag.name) if variables else None
            option = Option(help=flag.metadata["help"], envvar=variable, show_envvar=False)
            annotation = Annotated[flag.type, option]  # type: ignore[name-defined]
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(flag.name, keyword, default=flag.default, annotation=annotation))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return with_flags


@contextmanager
def _plain_errors() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except BrokenPipeError:
        raise  # as from `| head`; Typer leaves quietly
    except (SplitfillError, OSError) as error:
        from splitfill._cli.terminal import warn

        about_file = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}."
        warn(f"Error: {about_file or error}")
        raise typer.Exit(1) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_model_flags(model: str | None, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if not model and value != getattr(Settings, name):
            raise InvalidRequestError(f"--{name.replace('_', '-')} is for a server that --model starts. Drop it.")


def _log_as_launcher() -> None:
    logging.basicConfig(format=LOG_FORMAT.format(role="launcher"))
    logging.getLogger("splitfill").setLevel(logging.INFO)  # at this level, the hub's client would log every request


class _KnowsForeignFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if message := advice(self.name or "", args):
            ctx.fail(message)
        return super().parse_args(ctx, args)


class _RayAddressIsOptional(_KnowsForeignFlags):
    """Typer has no flags whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = pairwise([*args, "--"])
        return super().parse_args(ctx, [f"{a}=local" if a == "--ray" and b.startswith("-") else a for a, b in pairs])


def _launcher(model: str, ray: str | None, ray_cpus: float, **flags: Any) -> LocalCluster:
    if ray is None:
        if ray_cpus != RaySettings.ray_cpus:
            raise StartupError("--ray-cpus is for workers on Ray. Add --ray, or drop it.")
        return LocalCluster(Settings(model, **flags))
    from splitfill._launch.ray.launcher import RayCluster

    return RayCluster(Settings(model, **flags), RaySettings(ray, ray_cpus))


@app.command(cls=_RayAddressIsOptional, epilog=_VARIABLES)
@_takes_settings(flags_of("serve"))
def serve(model: _ModelArgument, **flags: Any) -> None:
    """Start a whole cluster, on this machine or on Ray."""
    _log_as_launcher()
    with suppress(KeyboardInterrupt), _plain_errors(), _launcher(model, **flags) as cluster:
        apis = f"{cluster.http_url} and " if cluster.settings.http else ""
        typer.echo(f"Serving {cluster.settings.name} at {apis}gRPC {cluster.grpc_address}")
        threading.Event().wait()


@app.command(cls=_RayAddressIsOptional, epilog=_VARIABLES)
@_takes_settings([flag for flag in flags_of("serve") if flag.name not in _API_FLAGS])
def verify(
    model: _ModelArgument,
    tokens: Annotated[int, Option(min=2, help="Length of the prompt. Go past the model's window, if any.")] = 600,
    **flags: Any,
) -> None:
    """Start a cluster as `serve` would, and compare it with transformers. It fails if they really differ."""
    from splitfill._cli.verify import run

    with _plain_errors():
        passed = run(_launcher(model, port=0, grpc_port=0, **flags), tokens)
    raise typer.Exit(0 if passed else 1)


@app.command(cls=_KnowsForeignFlags)
@_takes_settings([flag for flag in fields(Settings) if flag.name in SIZING_SETTINGS], variables=False)
def plan(
    model: _ModelArgument,
    cards: Annotated[int, Option(min=1, max=100_000, help="Cards in all.")],
    card_memory: Annotated[str, Option(metavar="SIZE", help="Of each card, such as 141GB or 81559MiB.")],
    decode: Annotated[int, Option(min=0, max=1, help="0 plans for scoring only.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
    **flags: Any,
) -> None:
    """Find how a model fits on some cards, from its config.json alone."""
    from splitfill._cli.plan import bytes_of, make_plan, show

    with _plain_errors():
        found = make_plan(Settings(model, **flags), cards, bytes_of(card_memory), generates=bool(decode))
    if as_json:
        typer.echo(json.dumps(found, indent=2))
    else:
        show(found)


def _add_role(role: str, summary: str) -> None:
    @app.command(role, cls=_KnowsForeignFlags, help=summary, epilog=_VARIABLES)
    @_takes_settings(flags_of(role))
    def start(model: _ModelArgument, **flags: Any) -> None:
        from splitfill._cli.role import run

        own = {flag.name: flags.pop(flag.name, flag.default) for flag in fields(RoleSettings)}
        _log_as_launcher()
        with suppress(KeyboardInterrupt), _plain_errors():
            run(role, Settings(model, **flags), RoleSettings(**own))


_add_role("router", "Run one router. It finds its workers by address or DNS name, as they come and go.")
_add_role("prefill", "Run one rank of a prefill group, or this host's ranks.")
_add_role("decode", "Run one rank of a decode worker, or this host's ranks.")


@app.command()
def scale(
    model: Annotated[str, Argument(metavar="MODEL", envvar=variable_of("model"), help="Its name in the APIs.")],
    prefill: Annotated[int | None, Option(min=1, help="Prefill groups.")] = None,
    decode: Annotated[int | None, Option(min=0, help="Decode workers.")] = None,
    ray: Annotated[str, Option(envvar=variable_of("ray"), help="The Ray cluster's HOST:PORT.")] = "auto",
) -> None:
    """Change the number of workers of a running `serve --ray`."""
    from splitfill._launch.ray.connection import rescale

    with _plain_errors():
        counts = rescale(ray, model, {"prefill": prefill, "decode": decode})
    typer.echo(f"Asked for {counts['prefill']} prefill group(s) and {counts['decode']} decode worker(s).")


class _InputTakesSeveral(TyperCommand):
    """A shell turns `-i *.jsonl` into several names after one flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for argument in args:
            if spelled[-2:-1] in (["-i"], ["--input"]) and not argument.startswith("-"):
                spelled.append("-i")
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


@app.command(cls=_InputTakesSeveral)
@_takes_settings([flag for flag in _MODEL_FLAGS if flag.name != "decode_ranks"], variables=False)
def score(
    text: Annotated[str | None, Argument(metavar="TEXT", help="Default: --input, or standard input.")] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input", "-i", metavar="PATH...", help="Files, folders or globs: JSON Lines, Parquet, CSV, TSV, text."
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="PATH", help="JSON Lines, Parquet or FOLDER/. A rerun goes on where it stopped."
        ),
    ] = None,
    form: Annotated[
        Literal["auto", "jsonl", "csv", "tsv", "lines", "whole"],
        Option("--format", help="Of the input. lines is a text a line, and whole is a text a file."),
    ] = "auto",
    encoding: Annotated[str | None, Option(help="Of the input. Default: UTF-8, or UTF-16 or -32 if it is.")] = None,
    input_field: Annotated[
        str | None, Option(help="The field to score. Default: text, ids, continuations, messages or completion.")
    ] = None,
    prompt_field: Annotated[str | None, Option(help="A field that goes before it, and is not scored.")] = None,
    output_field: Annotated[str, Option(help="The field that gets the result.")] = "splitfill",
    window: Annotated[
        int | None, Option(min=1, help="Tokens that the model reads at once. Default: its context.")
    ] = None,
    stride: Annotated[int | None, Option(min=1, help="Tokens that each later window scores. Default: all.")] = None,
    bos: Annotated[bool, Option("--bos", help="Score the first token too, after BOS or else EOS.")] = False,
    per_token: Annotated[bool, Option("--per-token", help="Write each token and its logprob.")] = False,
    top_k: Annotated[int, Option(min=0, help="Write each position's likeliest ids too.")] = 0,
    add_special_tokens: Annotated[bool, Option(help="Let the tokenizer add BOS and the like.")] = True,
    as_json: Annotated[bool, Option("--json", help="Write JSON Lines even to a terminal.")] = False,
    html: Annotated[Path | None, Option(help="Write a page of the first entries, coloured by surprise.")] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Do one of N parts, counted from 0.")] = "0/1",
    concurrency: Annotated[int, Option(min=1, max=16384, help="The most entries in flight.")] = 1024,
    url: _Url = None,
    model: _Model = None,
    api_key: _ApiKey = None,
    tls_ca: _TlsCa = None,
    **flags: Any,
) -> None:
    """Score a text, files or standard input. A terminal gets colours, and anything else JSON Lines."""
    from splitfill._cli.connection import connected
    from splitfill._cli.score import run
    from splitfill._cli.sources import Reading, plan_tasks
    from splitfill._rows import Options

    with _plain_errors():
        options = Options(
            input_field, per_token or top_k > 0, top_k, add_special_tokens, prompt_field, window, stride, bos
        )
        tasks = plan_tasks(text, inputs or [], output, shard, Reading(form, encoding, options.scored_fields))
        _check_model_flags(model, flags)
        server = connected(url, model, api_key, tls_ca, decode=0, **flags)
        tally = run(tasks, server, options, output_field, as_json or output == "-", html, concurrency)
    raise typer.Exit(1 if tally.bad or tally.unfinished else 0)


@app.command()
@_takes_settings(_MODEL_FLAGS, variables=False)
def generate(
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability. Default: the model's.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens. Default: the model's.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this string. May be repeated.")] = None,
    url: _Url = None,
    model: _Model = None,
    api_key: _ApiKey = None,
    tls_ca: _TlsCa = None,
    **flags: Any,
) -> None:
    """Continue a prompt, and print the text as it comes."""
    from splitfill._cli.connection import connected
    from splitfill._cli.generate import read_prompt, stream
    from splitfill.options import Sampling

    sampling = Sampling(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop or ()
    )
    with _plain_errors():
        _check_model_flags(model, flags)
        text = read_prompt(prompt)
        with connected(url, model, api_key, tls_ca, **flags) as client:
            stream(client, text, sampling)


@app.command()
def status(
    as_json: Annotated[bool, Option("--json", help="Print the server's own JSON.")] = False,
    url: _Url = None,
    api_key: _ApiKey = None,
    tls_ca: _TlsCa = None,
) -> None:
    """Show a server's workers, queues, KV pools and cache hits. It fails unless the server is ready."""
    from splitfill._cli.connection import fetch_status
    from splitfill._cli.status import show

    with _plain_errors():
        report = fetch_status(url, api_key, tls_ca)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        show(report)
    raise typer.Exit(0 if report["ready"] else 1)
