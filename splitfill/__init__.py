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
from splitfill.results import Choice, ContinuationScores, Generation, LabelScores, ModelInfo, Scores, Usage
from splitfill.settings import Settings

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "ContinuationScores",
    "DeadlineExceededError",
    "Generation",
    "InvalidRequestError",
    "LabelScores",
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
