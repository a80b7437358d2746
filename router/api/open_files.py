"""The process's limit on open files, of which every connection takes one."""

import asyncio
import contextlib
import errno
import logging
import os
import resource

# For a system whose hard limit is "unlimited", which cannot be asked for.
_PLENTY = (1 << 20, 10_240)
_LOOK_S, _QUIET_S = 0.5, 60.0

logger = logging.getLogger(__name__)


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in _PLENTY if hard == resource.RLIM_INFINITY else (hard,):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, limit()), hard))


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


async def watch() -> None:
    """The event loop and gRPC both drop new connections without a word when no file is left."""
    while True:
        await asyncio.sleep(_LOOK_S)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                logger.error("Out of open files at %d, so new connections are dropped. Raise `ulimit -Hn`.", limit())
                await asyncio.sleep(_QUIET_S)
