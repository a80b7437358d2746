"""Commands to the whole cluster, which return once every worker has acknowledged them."""

import asyncio

from common.net.timeouts import AwakeTimeout
from common.protocol.messages import Control
from router.fleet.dispatch import Dispatcher
from router.fleet.placement import Fleet
from splitfill.errors import UnavailableError

ACKNOWLEDGEMENT_TIMEOUT_S = 30.0
_POLL_S = 0.005


async def flush_cache(dispatcher: Dispatcher) -> None:
    await _until_acknowledged(dispatcher.fleet, dispatcher.fleet.flush_cache(), "flush")


async def _until_acknowledged(fleet: Fleet, control: Control, what: str) -> None:
    try:
        async with AwakeTimeout(ACKNOWLEDGEMENT_TIMEOUT_S):
            while late := [peer for peer in fleet.peers if peer.acknowledged < control.number]:
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        names = [f"the {peer.role} worker at {peer.address} ({peer.problem or 'no answer'})" for peer in late[:4]]
        others = f" and {len(late) - len(names)} more" if len(late) > len(names) else ""
        raise UnavailableError(
            f"The {what} was not acknowledged within {ACKNOWLEDGEMENT_TIMEOUT_S:g} s by {', '.join(names)}{others}. "
            "Every worker still carries it out before it takes another request from this router."
        ) from None
