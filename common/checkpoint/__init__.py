"""A model's files, and what they say."""

from common.checkpoint.files import Checkpoint

__all__ = ["Checkpoint"]
