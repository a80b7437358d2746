"""HTTP connections that end when they idle, or when their client stops reading."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from splitfill.settings import Settings

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as HttpProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol as HttpProtocol

logger = logging.getLogger(__name__)


@dataclass
class _Idle:
    # Longest idle first. Some have since begun a request.
    connections: dict[Any, None] = field(default_factory=dict)
    warned: bool = False


def timed_protocol(settings: Settings, most_connections: int) -> type[asyncio.Protocol]:
    """uvicorn only times the gap after a reply, and any byte restarts that."""
    idle = _Idle()
    stall_s = min(settings.stall_timeout, settings.request_timeout or settings.stall_timeout)

    class TimedProtocol(HttpProtocol):
        _idle_timer: asyncio.TimerHandle | None = None
        _stall_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > most_connections:
                self._make_room()
            self._begin_idling()

        def on_response_complete(self) -> None:
            self._begin_idling()
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._stall_timer = self.loop.call_later(stall_s, self._end_stalled)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._stall_timer:
                self._stall_timer.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            idle.connections.pop(self, None)
            for timer in filter(None, (self._idle_timer, self._stall_timer)):
                timer.cancel()

        def _begin_idling(self) -> None:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = self.loop.call_later(settings.idle_timeout, self._end_if_idle)
            idle.connections.pop(self, None)
            idle.connections[self] = None

        def _end_if_idle(self) -> bool:
            idle.connections.pop(self, None)
            if is_idle := self.cycle is None or self.cycle.response_complete:
                self.transport.abort()  # closing would wait for a client that does not read
            return is_idle

        def _end_stalled(self) -> None:
            logger.warning("Dropped a client that read nothing for %g s (--stall-timeout).", stall_s)
            self.transport.abort()

        def _make_room(self) -> None:
            if not idle.warned:
                idle.warned = True
                line = "Running out of open files at %d connections, so idle ones are closed early. Raise `ulimit -Hn`."
                logger.warning(line, most_connections)
            while idle.connections and not next(iter(idle.connections))._end_if_idle():
                pass

    return TimedProtocol
