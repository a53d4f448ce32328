"""Gives each launch and connection to the post with the least load, and queues the launches that must wait."""

import asyncio
import socket
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

from kerndex.formats.errors import Error, Overloaded
from kerndex.formats.keys import split_backend
from kerndex.service import wire
from kerndex.service.budget import Budget
from kerndex.service.posts import Post, Site
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally

_Wish = tuple[str, int | None]
"""A kind of backend, and a device unless any will do."""


class _Waiter(NamedTuple):
    arrived: float
    turn: "asyncio.Future[Post]"


class Dispatcher:
    def __init__(self, site: Site, limits: Limits, tally: Tally, budget: Budget) -> None:
        self._site, self._limits, self._tally, self._budget = site, limits, tally, budget
        self.queued, self.connections = Counter[str](), Counter[str]()
        """By kind."""
        self.is_draining = False
        self._waiting: dict[_Wish, deque[_Waiter]] = {}
        self._choices = count(1)
        site.on_change = self._give_turns

    async def launch(self, backend: str, deadline: float, request: list[Any], body: bytes | memoryview) -> bytes:
        """`request` starts with the kernel's name."""
        post, outcome, arrived = None, Error.code, monotonic()
        try:
            while True:
                post = (posts := self._site.posts(*(wish := _wish(backend))))[0]
                post = self._take_turn(posts) or await self._wait(wish, arrived)
                try:
                    self._budget.check()  # Its answer will need room too.
                    answer = await post.launch(deadline, request, monotonic() - arrived, body)
                    outcome = "ok"
                    return answer
                except Error as error:
                    if not self._is_for_another(error, post, wish):
                        raise
                finally:
                    self._end_turn(post)
        except Error as error:
            outcome = error.code
            raise
        except asyncio.CancelledError:
            outcome = "abandoned"
            raise
        finally:
            self._tally.launched(request[0], post.kind if post and post.has_started else "none", outcome)

    async def attend(self, client: socket.socket, backend: str, deadline: float, key: bytes) -> None:
        if self.is_draining:
            raise Overloaded(wire.STOPPING)
        kind, index = _wish(backend)
        post = self._least_loaded(_sound(self._site.posts(kind, index)))
        leaving = sum(each.leaving for each in self._site.posts(kind, None))
        if self.connections[kind] - leaving >= (most := self._limits.connections):
            raise Overloaded(f"all {kind} connections are taken; {wire.limit('connections', most)}")
        self.connections[kind] += 1
        post.connections += 1
        try:
            await post.attend(client, deadline, key)
            return
        except Error as error:
            if not self._is_for_another(error, post, (kind, index)):
                raise
        finally:
            self.connections[kind] -= 1
            post.connections -= 1
        await self.attend(client, backend, deadline, key)

    def readiness(self) -> tuple[bool, dict[str, str]]:
        """Ready if every backend that the site has can launch; and a word on each backend."""
        backends = self._site.backends()
        words = {kind: self._trouble(kind) or "ready" for kind in backends}
        absent = (kind for kind, posts in backends.items() if posts and all(post.is_absent for post in posts))
        return {*(words[kind] for kind in words.keys() - {*absent})} <= {"ready"}, words

    def _is_for_another(self, error: Error, post: Post, wish: _Wish) -> bool:
        """Whether a post has turned out to have no worker, while another may."""
        is_why = post.failure is not None and str(post.failure) == str(error)
        return is_why and not all(each.failure for each in self._site.posts(*wish))

    def _trouble(self, kind: str) -> str | None:
        """Why a launch would not be served now."""
        if self.is_draining:
            return wire.STOPPING
        try:
            posts = self._site.posts(kind, None)
        except Error as error:
            return str(error)
        for post in _sound(posts):
            if post.failure or not post.has_started:
                return str(post.failure or "starting")
        if self._budget.is_spent:
            return "the server holds too many bodies"
        return "its queue is full" if self.queued[kind] >= self._limits.queue and not _free(posts) else None

    def _least_loaded(self, posts: Iterable[Post]) -> Post:
        """Of equals, the one that has waited longest."""
        post = min(posts, key=lambda post: ((post.running + post.connections) / post.turns, post.last_chosen))
        post.last_chosen = next(self._choices)
        return post

    def _take_turn(self, posts: Sequence[Post]) -> Post | None:
        if not (free := _free(posts)):
            return None
        (post := self._least_loaded(free) if free[1:] else free[0]).running += 1
        return post

    def _end_turn(self, post: Post) -> None:
        post.running -= 1
        if self._waiting:
            self._give_turns()

    async def _wait(self, wish: _Wish, arrived: float) -> Post:
        if self.queued[kind := wish[0]] >= (most := self._limits.queue):
            raise Overloaded(f"all {kind} workers are busy, and {most} launches wait; {wire.limit('queue', most)}")
        waiter = _Waiter(arrived, asyncio.get_running_loop().create_future())
        (line := self._waiting.setdefault(wish, deque())).append(waiter)
        self.queued[kind] += 1
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if not waiter.turn.cancelled() and not waiter.turn.exception():
                self._end_turn(waiter.turn.result())
            elif waiter in line:
                line.remove(waiter)
            raise
        finally:
            self.queued[kind] -= 1

    def _give_turns(self) -> None:
        """In the order of arrival, as far as each can have the device that it wants."""
        self._waiting = {wish: line for wish, line in self._waiting.items() if line}
        lines = dict(self._waiting)
        while lines:
            wish, line = min(lines.items(), key=lambda item: item[1][0].arrived)
            turn = line[0].turn
            try:
                if not turn.done() and (post := self._take_turn(self._site.posts(*wish))):
                    turn.set_result(post)
            except Error as error:
                turn.set_exception(error)
            if turn.done():
                line.popleft()
            if not (line and turn.done()):
                del lines[wish]


@lru_cache(256)
def _wish(backend: str) -> _Wish:
    kind, index = split_backend(backend)
    return kind, index if ":" in backend else None


def _sound(posts: Sequence[Post]) -> Sequence[Post]:
    """Or else all of them, since one that has failed says why."""
    return [post for post in posts if not post.failure] or posts


def _free(posts: Sequence[Post]) -> list[Post]:
    return [post for post in _sound(posts) if post.running < post.turns]
