"""Splitfill: an LLM server for log-probabilities, and its client."""

from splitfill.client import AsyncClient, Client
from splitfill.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    SplitfillError,
    StartupError,
    UnavailableError,
)
from splitfill.launcher import LocalCluster
from splitfill.options import Sampling, ScoreOptions
from splitfill.results import Choice, Generation, ModelInfo, Scores, Usage
from splitfill.settings import Settings

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "DeadlineExceededError",
    "Generation",
    "InvalidRequestError",
    "LocalCluster",
    "ModelInfo",
    "OverloadedError",
    "Sampling",
    "ScoreOptions",
    "Scores",
    "Settings",
    "SplitfillError",
    "StartupError",
    "UnavailableError",
    "Usage",
]
