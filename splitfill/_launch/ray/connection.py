"""Joins a Ray cluster, or starts one that stays on this machine."""

import importlib.util
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from splitfill import _container
from splitfill._addresses import split_address
from splitfill.errors import StartupError, UnavailableError

LOCAL = "local"
NAMESPACE = "splitfill"
_ANSWER_S = 10
# Despite its name, this keeps Ray on loopback on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

logger = logging.getLogger(__name__)


def offline_variables(home: Path) -> dict[str, str]:
    """For a Ray cluster that listens on loopback and calls nobody. `home` is an empty folder that outlives it."""
    # Even with statistics off, a head asks the cloud metadata addresses where it is, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    statistics = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
    # Ray's workers would otherwise yield to every other process of the machine, and so would our services.
    return {"HOME": str(home), "RAY_worker_niceness": "0", **statistics, **_LOOPBACK}


@contextmanager
def connected(address: str, least_cpus: int = 1) -> Iterator[None]:
    """`least_cpus` is what a local Ray offers, even on fewer cores."""
    if not importlib.util.find_spec("ray"):
        raise StartupError("--ray needs Ray. Install Splitfill with its `ray` extra, on every node.")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address == LOCAL:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="splitfill-ray-"))
            with _environment(_token_variables() | offline_variables(Path(home))):
                import ray

                cpus = max(least_cpus, _container.cpus())
                # No tensor goes through Ray, so its object store may be the smallest.
                ray.init(
                    LOCAL,
                    namespace=NAMESPACE,
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=80 << 20,
                    logging_level=logging.WARNING,
                )
            logger.info("Started Ray at %s.", ray.get_runtime_context().gcs_address)
        else:
            _check_answers(address)
            import ray

            try:
                ray.init(address, namespace=NAMESPACE, logging_level=logging.WARNING)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise StartupError(
                    f"Cannot join Ray at {address}: {str(error).strip()}\nRun this on one of the cluster's nodes, "
                    "with its token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
                ) from None
        stack.callback(ray.shutdown)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler would exit with an error
            signal.signal(signal.SIGTERM, on_sigterm)
        yield


def rescale(address: str, name: str, counts: Mapping[str, int | None]) -> dict[str, int]:
    """Changes the counts that are not None, and returns all of them."""
    if address == LOCAL:
        raise StartupError("--ray is 'local', which names no cluster. Give the address that `serve` logged.")
    with _environment(_LOOPBACK if address.startswith("127.") else {}), connected(address):
        import ray

        try:
            targets = ray.get_actor(name)
            changes = {role: count for role, count in counts.items() if count is not None}
            return dict(ray.get(targets.update.remote(changes), timeout=_ANSWER_S))
        except (ValueError, ray.exceptions.RayError):
            served = ", ".join(ray.util.list_named_actors()) or "nothing"
            raise UnavailableError(
                f"No `serve --ray` on this cluster answers for {name}. It serves {served}."
            ) from None


def _check_answers(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address == "auto":
        return
    try:
        socket.create_connection(split_address(address), _ANSWER_S).close()
    except ValueError:
        raise StartupError(f"--ray is {address!r}. Give the HOST:PORT of Ray's head, or 'auto'.") from None
    except OSError as error:
        raise StartupError(f"No Ray answers at {address} ({error}). Start its head, or check --ray.") from None


def _token_variables() -> dict[str, str]:
    """The user's own token, which `splitfill scale` will present. Ray would look for it in the stand-in home."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    path = Path.home() / ".ray" / "auth_token"
    try:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.touch(0o600)
            path.write_text(secrets.token_hex(32))
    except OSError as error:
        raise StartupError(f"Cannot write Ray's token to {path}: {error.strerror}. Set RAY_AUTH_TOKEN.") from None
    return {"RAY_AUTH_TOKEN_PATH": str(path)}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """All but HOME stay set, since Ray reads some of them again."""
    home = Path.home()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ["HOME"] = str(home)
