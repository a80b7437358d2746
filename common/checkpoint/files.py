"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from splitfill.errors import StartupError

_CHECKSUM_BYTES = 1 << 20


class Files:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision

    def find(self, name: str) -> Path | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download  # slow to import, and a folder does without

        try:
            return Path(hf_hub_download(self.name, name, revision=self._revision))
        except (errors.EntryNotFoundError, errors.HFValidationError):
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            return None
        except OSError as error:
            raise StartupError(f"Cannot download {name} of {self.name}: {error}") from None

    def json(self, name: str) -> dict[str, Any] | None:
        if not (path := self.find(name)):
            return None
        try:
            content = json.loads(path.read_bytes())  # bytes: json sees through byte-order marks and UTF-16
        except (OSError, ValueError) as error:
            raise StartupError(f"{path} cannot be read as JSON: {error}. Fix it, or download it again.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    @cached_property
    def weights(self) -> list[Path]:
        if whole := self.find("model.safetensors"):
            return [whole]
        index = self.json("model.safetensors.index.json")
        if not index or not index.get("weight_map"):
            raise StartupError(
                f"{self.name} has neither model.safetensors nor model.safetensors.index.json. "
                "Save it in the safetensors format, or pass --random-weights."
            )
        files = []
        for name in sorted(set(index["weight_map"].values())):
            if not (shard := self.find(name)):
                raise StartupError(f"{self.name} lacks {name}, which its index names. Copy or download it again.")
            files.append(shard)
        return files

    def weight_version(self) -> str:
        """Covers every byte: a fine-tune may change a few rows of one matrix."""
        with ThreadPoolExecutor(8) as threads:
            checksums = list(threads.map(_checksum, self.weights))
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Weights that are written while they are read would be those of no model."""

        def stamps() -> list[tuple[int, int, int]]:
            return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.weights)]

        before = stamps()
        yield
        if stamps() != before:
            raise StartupError(f"The weights of {self.name} changed while they were being loaded. Start again.")


def _checksum(path: Path) -> list[int]:
    """A CRC for every 64 MiB. CRCs catch accidents, which is the job here, at memory speed."""
    checksums: list[int] = []
    with path.open("rb") as file:
        for index, piece in enumerate(iter(partial(file.read, _CHECKSUM_BYTES), b"")):
            checksums.append(zlib.crc32(piece, checksums.pop() if index % 64 else 0))
    return checksums
