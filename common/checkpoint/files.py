"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from splitfill._hub import Snapshot, is_folder
from splitfill.errors import StartupError

# In transformers' order of preference. Each may also be shards that an index names.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def read_text(path: Path) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))  # it sees byte-order marks and UTF-16
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None


def stamps(paths: Iterable[Path]) -> list[tuple[int, int, int]]:
    """They change when a file is written or replaced."""
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]


class Files:
    """All of a hub model's files come from the commit that `revision` means when this is made."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._snapshot = name, None if is_folder(name) else Snapshot(name, revision)

    def find(self, name: str) -> Path | None:
        if self._snapshot:
            return self._snapshot.find(name)
        path = Path(self.name, name).expanduser()
        try:
            return path if path.is_file() else None
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from None

    def json(self, name: str) -> dict[str, Any] | None:
        if not (path := self.find(name)):
            return None
        try:
            content = json.loads(read_text(path))
        except ValueError as error:
            raise StartupError(f"{path} cannot be read as JSON: {error}. Fix it, or download it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    @cached_property
    def weights(self) -> list[Path]:
        for name in _WEIGHTS:
            if whole := self.find(name):
                return [whole]
            if index := (self.json(f"{name}.index.json") or {}).get("weight_map"):
                if not (isinstance(index, dict) and all(isinstance(each, str) for each in index.values())):
                    raise StartupError(
                        f"The weight_map of {self.name} must name a file for each tensor. Save it again."
                    )
                return list(map(self._shard, sorted(set(index.values()))))
        raise StartupError(
            f"{self._place()} has neither {' nor '.join(_WEIGHTS)}, nor an index of their shards. "
            "Save it in the safetensors format, or pass --random-weights."
        )

    @cached_property
    def indexed_tensors(self) -> list[str] | None:
        """The names of the tensors, if an index gives them without any weights being downloaded."""
        return list((self.json(f"{_WEIGHTS[0]}.index.json") or {}).get("weight_map") or ()) or None

    def _shard(self, name: str) -> Path:
        if not (shard := self.find(name)):
            raise StartupError(f"{self._place()} lacks {name}, which its index names. Copy or download it again.")
        return shard

    def _place(self) -> str:
        offline = self._snapshot and self._snapshot.is_offline
        return f"The hub is out of reach, and the cached copy of {self.name}" if offline else self.name

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Weights that are written while they are read would be those of no model."""
        before = stamps(self.weights)
        yield
        if stamps(self.weights) != before:
            raise StartupError(f"The weights of {self.name} changed while they were being loaded. Start again.")
