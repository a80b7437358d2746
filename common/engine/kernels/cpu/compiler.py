"""Builds the C kernels for this processor, once, with the system's C compiler."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
_FLAGS = [
    "-O3",
    "-march=native",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-pthread",
    "-shared",
    "-fPIC",
]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")
_TIMEOUT_S = 60
# The C arguments: p is a pointer, l a long, f a float.
_SIGNATURES = {
    "use_threads": "l",
    "linear_vectors": "ppplll",
    "linear_tiles": "ppplllp",
    "add_norm": "ppppllf",
    "gate": "ppll",
    "run_chain": "pppppllll",
    "rotate_and_store": "pppppplllllf",
    "summarise": "pppppppll",
    "top_ids": "ppplll",
    "attend": "ppppppppllllllff",
}
_TYPES = {"p": ctypes.c_void_p, "l": ctypes.c_long, "f": ctypes.c_float}

logger = logging.getLogger(__name__)


@cache
def native_library() -> ctypes.CDLL | None:
    """None where there is no compiler that can build it."""
    command = [os.environ.get("CC", "cc"), *_FLAGS]
    try:
        library = _load(command)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Using torch's slower CPU kernels. Install gcc to build Splitfill's own (%s).", error)
        return None
    for name, signature in _SIGNATURES.items():
        if function := getattr(library, name, None):
            function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return library


def _load(command: list[str]) -> ctypes.CDLL:
    # The predefined macros name the compiler and every instruction set that it will use.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    key = hashlib.sha256(repr([command, sorted(macros.splitlines()), *map(Path.read_bytes, _SOURCES)]).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "splitfill"
    cached = folder / f"native-{key.hexdigest()[:16]}.so"
    if cached.is_file():
        return ctypes.CDLL(str(cached))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=folder)
    except OSError:  # a read-only home
        workspace = tempfile.TemporaryDirectory()
    with workspace as name:
        built = Path(name) / cached.name
        _run([*command, *(str(source) for source in _SOURCES if source.suffix == ".c"), "-lm", "-o", str(built)])
        library = ctypes.CDLL(str(built))
        if built.parent.parent == folder:
            built.replace(cached)  # atomic, since all workers start at once
        return library


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=_TIMEOUT_S).stdout
