"""The threads on which a rank runs its model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")


class ModelThread:
    """Keeps the model off the event loop. A step is launched on one thread and collected on another,
    so waiting for a device's results never delays the next launch."""

    def __init__(self) -> None:
        self._launcher = ThreadPoolExecutor(1, "model")
        self._collector = ThreadPoolExecutor(1, "collect")

    def call(self, work: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._launcher.submit(torch.inference_mode()(work)))

    def step(self, launch: Callable[[], Callable[[], Result]]) -> asyncio.Future[Result]:
        """Steps run, and end, in the order of these calls."""
        launched = self._launcher.submit(torch.inference_mode()(launch))
        return asyncio.wrap_future(self._collector.submit(lambda: launched.result()()))
