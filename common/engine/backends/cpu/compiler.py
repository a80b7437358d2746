"""Builds the C kernels for this processor, once for each machine, with the system's C compiler."""

import ctypes
import fcntl
import hashlib
import os
import platform
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
_FLAGS = [
    "-O3",
    "-march=native",
    "-ffp-contract=off",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-pthread",
    "-shared",
    "-fPIC",
]
if platform.system() == "Linux":
    _FLAGS.append("-Wl,-Bsymbolic")  # our `linear` must not resolve to another library's
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")
# A build takes seconds, unless the machine is very busy.
_TIMEOUT_S = 900


class BuildError(Exception):
    """Names the cause, for the user."""


@cache
def native_library() -> ctypes.CDLL:
    command = [os.environ.get("CC", "cc"), *_FLAGS]
    # The predefined macros name the compiler and every instruction set that it will use.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = _digest(repr([command, sorted(macros.splitlines()), *map(Path.read_bytes, _SOURCES)]).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "splitfill"
    with ExitStack() as held:
        if not (library := _cached(folder, key)):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context((folder / "build.lock").open("w")), fcntl.LOCK_EX)
            except OSError:  # a read-only home
                folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        try:
            return ctypes.CDLL(str(library or _cached(folder, key) or _build(command, folder, key)))
        except OSError as error:
            raise BuildError(f"The kernels cannot be kept in {folder}: {error}. Set XDG_CACHE_HOME.") from None


def _cached(folder: Path, key: str) -> Path | None:
    """A library's name ends in the digest of its bytes. Loading one that is cut short would kill the process."""
    return next(
        (path for path in folder.glob(f"native-{key}-*.so") if path.stem.endswith(_digest(path.read_bytes()))), None
    )


def _build(command: list[str], folder: Path, key: str) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as workspace:
        built = Path(workspace, "native.so")
        _run([*command, *(str(source) for source in _SOURCES if source.suffix == ".c"), "-lm", "-o", str(built)])
        return built.replace(folder / f"native-{key}-{_digest(built.read_bytes())}.so")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, check=True, capture_output=True, timeout=_TIMEOUT_S).stdout
    except OSError as error:
        raise BuildError(
            f"The C compiler {command[0]} cannot be run: {error.strerror}. Install gcc, or set CC."
        ) from None
    except subprocess.TimeoutExpired:
        raise BuildError(
            f"{command[0]} did not finish in {_TIMEOUT_S} s. Start again when the machine is less busy."
        ) from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr.decode(errors='replace').strip()[-500:]}") from None
