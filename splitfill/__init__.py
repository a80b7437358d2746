"""Splitfill: an LLM server for log-probabilities, and its client."""

from importlib import import_module
from typing import TYPE_CHECKING

from splitfill._launch.local import LocalCluster
from splitfill.errors import (
    AbortedError,
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SplitfillError,
    StartupError,
    UnavailableError,
)
from splitfill.settings import Settings

if TYPE_CHECKING:
    from splitfill.client import AsyncClient, Client
    from splitfill.options import Sampling, ScoreOptions
    from splitfill.results import (
        Choice,
        ContinuationScores,
        DocumentScores,
        Generation,
        LabelScores,
        ModelInfo,
        RankedDocument,
        Scores,
        Usage,
        VersionSpan,
    )
else:

    def __getattr__(name: str) -> object:
        """These need numpy and gRPC, which take longer to import than `splitfill --help` may."""
        for module in ("options", "results", "client") if name in __all__ else ():
            if found := getattr(import_module(f"splitfill.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'splitfill' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AbortedError",
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Client",
    "ContinuationScores",
    "DeadlineExceededError",
    "DocumentScores",
    "Generation",
    "InvalidRequestError",
    "LabelScores",
    "LocalCluster",
    "ModelInfo",
    "NotFoundError",
    "OverloadedError",
    "RankedDocument",
    "Sampling",
    "ScoreOptions",
    "Scores",
    "Settings",
    "SplitfillError",
    "StartupError",
    "UnavailableError",
    "Usage",
    "VersionSpan",
]
