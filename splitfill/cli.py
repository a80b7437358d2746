"""The `splitfill` command."""

import inspect
import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from splitfill.errors import StartupError
from splitfill.launcher import LOG_FORMAT, LocalCluster
from splitfill.settings import Settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An LLM server for log-probabilities."""


def _takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a MODEL argument and a flag for every other field of Settings."""
    model, *flags = fields(Settings)
    keyword = inspect.Parameter.KEYWORD_ONLY
    argument = typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parameters = [inspect.Parameter(model.name, keyword, annotation=Annotated[str, argument])]
    for flag in flags:
        annotation = Annotated[flag.type, typer.Option(help=flag.metadata["help"])]  # type: ignore[name-defined]
        parameters.append(inspect.Parameter(flag.name, keyword, default=flag.default, annotation=annotation))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@app.command()
@_takes_settings
def serve(**flags: Any) -> None:
    """Start a router, prefill groups and decode workers on this machine."""
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT.format(role="launcher"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalCluster(Settings(**flags)) as cluster:
            apis = f"{cluster.http_url} and " if cluster.settings.http else ""
            typer.echo(f"Serving {cluster.settings.name} at {apis}gRPC {cluster.grpc_address}")
            threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except StartupError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
