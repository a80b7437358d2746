"""Checks on config.json. A value that would change the scores is refused unless it is implemented."""

from typing import Any

from splitfill.errors import StartupError


def require(config: dict[str, Any], key: str, *implemented: object) -> None:
    """A key that is absent or null passes."""
    if config.get(key) is not None and config[key] not in implemented:
        raise StartupError(
            f"config.json has {key} {config[key]!r}, but this family is implemented for "
            f"{' or '.join(map(repr, implemented))} only. Choose another checkpoint."
        )


def layer_kinds(config: dict[str, Any], key: str, default: list[str], *implemented: str) -> list[str]:
    """A list with an entry for each layer."""
    kinds: list[str] = config.get(key) or default
    if len(kinds) != len(default):
        raise StartupError(f"config.json has {len(kinds)} {key} for {len(default)} layers. Give one for each.")
    for kind in kinds:
        require({key: kind}, key, *implemented)
    return kinds
