"""Which pages hold which prefixes: a tree with a page at each node, evicted least recently used first."""

import bisect
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from common.cache.pages import PageAllocator

TOKEN_BYTES = 4


def common_tokens(left: bytes, right: bytes) -> int:
    """The length of the common prefix of two runs of int32 tokens."""
    count = min(len(left), len(right)) // TOKEN_BYTES
    differs = np.frombuffer(left, np.int32, count) != np.frombuffer(right, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False, slots=True)
class _Node:
    """A page. Only a full one has children. A root has no page, and its namespace for a key."""

    key: bytes
    page: int = -1
    parent: "_Node | None" = None
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    # In order, so that the child that shares most with a key is beside it.
    keys: list[bytes] = field(default_factory=list)

    def closest_child(self, key: bytes) -> tuple["_Node | None", int]:
        at = bisect.bisect_left(self.keys, key)
        shared, best = max(((common_tokens(key, k), k) for k in self.keys[max(0, at - 1) : at + 1]), default=(0, b""))
        return self.children.get(best) if shared else None, shared


class Match(NamedTuple):
    tokens: int
    # Pages that match whole, and then one that matches in part, if any does.
    pages: list[int]
    partial_page: int | None = None


class PrefixCache:
    """Holds one reference to each of its pages. A page that nobody else holds is idle, and may be evicted.

    Whoever holds a page must hold its ancestors, and release them after it: then the oldest idle page is a leaf.
    """

    def __init__(self, pages: PageAllocator) -> None:
        self._pages = pages
        self._page_bytes = pages.page_tokens * TOKEN_BYTES
        self._roots: dict[bytes, _Node] = {}
        self._nodes: dict[int, _Node] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        pages.on_last_reference = self._note_idle

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def match(self, namespace: str, tokens: bytes) -> Match:
        if not (node := self._roots.get(namespace.encode())):
            return Match(0, [])
        pages: list[int] = []
        for start in range(0, len(tokens), self._page_bytes):
            key = tokens[start : start + self._page_bytes]
            if len(key) < self._page_bytes or key not in node.children:
                child, shared = node.closest_child(key)
                return Match(start // TOKEN_BYTES + shared, pages, child.page if child else None)
            node = node.children[key]
            pages.append(node.page)
        return Match(len(pages) * self._pages.page_tokens, pages)

    def hold(self, pages: list[int]) -> list[int]:
        """Takes a reference to cached pages, for the caller to release."""
        for page in pages:
            self._idle.pop(page, None)
        return self._pages.share(pages)

    def publish(self, namespace: str, parent_page: int | None, key: bytes, page: int) -> int:
        """Offers the page that follows `parent_page`. Returns it, or the one that the cache has for these tokens."""
        if parent_page is None:
            parent = self._roots.setdefault(namespace.encode(), _Node(namespace.encode()))
        else:
            parent = self._nodes[parent_page]
        known, shared = parent.closest_child(key)
        if known and shared * TOKEN_BYTES == len(key):
            return known.page
        parent.children[key] = self._nodes[page] = _Node(key, page, parent)
        bisect.insort(parent.keys, key)
        self._pages.share([page])
        return page

    def allocate(self, count: int) -> list[int]:
        """Fresh pages, at the cost of idle ones if need be."""
        while self._pages.free < count:
            page, _ = self._idle.popitem(last=False)
            node = self._nodes.pop(page)
            parent = node.parent
            assert parent and not node.children
            del parent.children[node.key], parent.keys[bisect.bisect_left(parent.keys, node.key)]
            if parent.parent is None and not parent.children:
                del self._roots[parent.key]
            self._pages.release([page])
        return self._pages.allocate(count)

    def flush(self) -> None:
        pages = list(self._nodes)
        self._roots, self._nodes, self._idle = {}, {}, OrderedDict()
        self._pages.release(pages)

    def _note_idle(self, page: int) -> None:
        if page in self._nodes:
            self._idle[page] = None
