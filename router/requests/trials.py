"""Each new grammar is tried in a process of its own, before any worker gets it.

A compiler cannot be interrupted, and a chain of a few thousand references overflows its stack, which ends its process.
"""

import asyncio
import contextlib
import hashlib
import marshal
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common.grammar import Grammars, error_of
from splitfill.errors import InvalidRequestError, SplitfillError

# Of processor time. A worker compiles a new grammar during a step, so this also bounds that delay.
COMPILE_S = 0.25
# A worker's thread has 8 MiB, so a grammar that compiles within this is safe there.
_STACK_BYTES = 1 << 20
_PROCESSES, _REMEMBERED = 2, 4096


class Trials:
    def __init__(self, token_bytes: list[bytes], special: frozenset[int]) -> None:
        self._vocabulary = token_bytes, special
        self._threads = ThreadPoolExecutor(_PROCESSES, "grammar")
        self._idle: list[subprocess.Popen[bytes]] = []
        # By the digest of a grammar: what is wrong with it, if anything.
        self._verdicts: dict[bytes, str] = {}

    async def check(self, lark: str) -> None:
        digest = hashlib.sha256(lark.encode()).digest()
        if (verdict := self._verdicts.get(digest)) is None:
            verdict = await asyncio.get_running_loop().run_in_executor(self._threads, self._try, lark, digest)
            self._verdicts[digest] = verdict
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict:
            raise InvalidRequestError(f"The output's schema or grammar cannot be used: {verdict}.")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._idle:
            _end(process)

    def _try(self, lark: str, digest: bytes) -> str:
        if (known := self._verdicts.get(digest)) is not None:  # it waited behind another request with the same one
            return known
        process = self._process()
        if (verdict := _ask(process, lark)) is not None:
            self._idle.append(process)
            return verdict
        if (status := _end(process)) == -signal.SIGPROF:
            return f"it takes over {COMPILE_S} s to compile. Make it smaller"
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            return "its rules, references or properties nest too deeply. Make it smaller"
        raise SplitfillError(f"The process that compiles grammars ended with status {status}. Try again.")

    def _process(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe)
        if _ask(process, self._vocabulary) is None:
            raise SplitfillError(f"The process that compiles grammars could not start (status {_end(process)}).")
        return process


def _ask(process: subprocess.Popen[bytes], question: Any) -> str | None:
    """None if the process has ended."""
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError, EOFError):
        marshal.dump(question, process.stdin)
        process.stdin.flush()
        return str(marshal.load(process.stdout))
    return None


def _end(process: subprocess.Popen[bytes]) -> int:
    process.communicate()
    return process.returncode


def _verdict(grammars: Grammars, lark: str) -> str:
    """Does what a worker will: it computes a mask, takes a token and rolls it back. Empty if all is well."""
    matcher = grammars.compile(lark)
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    if not matcher.is_error() and matcher.consume_token((mask & -mask).bit_length() - 1):
        matcher.rollback(1)
    return error_of(matcher).replace("NoExtensionBias", "no text matches it")


def _serve() -> None:
    """Until the router closes the pipe, or dies."""
    with contextlib.suppress(EOFError, BrokenPipeError):
        grammars, verdict = Grammars(*marshal.load(sys.stdin.buffer)), ""
        while True:
            os.write(sys.stdout.fileno(), marshal.dumps(verdict))
            lark = marshal.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, COMPILE_S)  # the signal ends the process
            verdict = _verdict(grammars, lark)
            signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_serve)).start()
    thread.join()
