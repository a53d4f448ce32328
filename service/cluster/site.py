"""The `Site` of a Ray cluster. It asks for an actor for each CPU and GPU; Ray places and restarts them."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import ray

from kerndex.formats.errors import Error, Overloaded, Unavailable
from kerndex.launch.plugins import check_known
from kerndex.service.cluster.actor import KerndexActor
from kerndex.service.cluster.outpost import Outpost
from kerndex.service.cluster.threads import aside
from kerndex.service.holdings import Holdings
from kerndex.service.logs import current_level, log, report_failure
from kerndex.service.metrics import Ledger
from kerndex.service.posts import Post
from kerndex.service.settings import Settings
from kerndex.service.tally import Row, rows

_RESOURCES = {"cpu": "CPU", "cuda": "GPU"}
_ROUND = 1.0
_RETRY = 5.0
_PATIENCE, _HEAD_PATIENCE = 2.0, 10.0


class _Seat:
    """One actor, through all its restarts."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.actor: Any = None
        self.outpost: Outpost | None = None
        self.task: asyncio.Task[None] | None = None


class Cluster:
    def __init__(self, holdings: Holdings, settings: Settings) -> None:
        self._holdings, self._settings = holdings, settings
        self.on_change: Callable[[], None] = lambda: None
        self._seats: dict[str, list[_Seat]] = {kind: [] for kind in _RESOURCES}
        self._manned: dict[str, list[Outpost]] = {kind: [] for kind in _RESOURCES}
        """Those whose first worker has started, or has failed to."""
        self._trouble: dict[str, str] = {}
        """Why the latest actor of a kind could not be used."""
        self._ledger, self._lost, self._is_draining = Ledger(), Counter({"cpu": 0}), False
        self._kinds = {*_RESOURCES}
        """Those that the cluster has had resources for; until it has told, all."""
        self._create = ray.remote(max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD")(KerndexActor)

    def posts(self, kind: str, index: int | None) -> list[Post]:
        check_known(kind)
        if kind == "cuda" and index is not None:
            raise Unavailable(f"Ray chooses the GPU here, so ask for cuda, and not for cuda:{index}")
        host = "cuda" if kind == "cuda" else "cpu"  # Another package's backend runs beside the CPU's.
        if manned := [outpost for outpost in self._manned[host] if not outpost.peer.loss]:
            return [outpost.post(f"{kind}:{index}" if index else kind) for outpost in manned]
        if host not in self._kinds:
            raise Unavailable("the Ray cluster has no GPU")
        raise Overloaded(self._vacancy(host))

    def backends(self) -> dict[str, list[Post]]:
        kinds = [kind for kind, seats in self._seats.items() if seats] or ["cpu"]
        return {kind: [outpost.post(kind) for outpost in self._manned[kind]] for kind in kinds}

    def _vacancy(self, kind: str) -> str:
        lack = "Ray is starting an actor, or has no free {} for one" if self._seats[kind] else "the cluster has no {}"
        return f"there is no {kind} worker: {self._trouble.get(kind, lack.format(_RESOURCES[kind]))}"

    async def workers(self) -> list[dict[str, Any]]:
        return [worker for listed in await self._ask_all("workers") for worker in listed or ()]

    async def measure(self) -> list[Row]:
        return [*await self._ledger.measure(each.peer for each in self._outposts()), *rows(actors_lost=self._lost)]

    async def keep_watch(self) -> None:
        while not self._is_draining:
            try:
                nodes = await asyncio.wait_for(asyncio.wrap_future(aside(ray.nodes)), _HEAD_PATIENCE)
            except Exception as error:
                log(logging.ERROR, "ray_failed", cause=str(error) or "its head does not answer")
            else:
                self._follow(nodes)
            await asyncio.sleep(_ROUND)

    def drain(self) -> None:
        self._is_draining = True
        for outpost in self._outposts():
            outpost.peer.tell("drain")

    async def close(self) -> None:
        """Ray ends the actors themselves, since this process owns them."""
        await self._ask_all("close")

    def _outposts(self) -> list[Outpost]:
        return [seat.outpost for seats in self._seats.values() for seat in seats if seat.outpost]

    async def _ask_all(self, verb: str) -> list[Any]:
        async def ask(outpost: Outpost) -> Any:
            with contextlib.suppress(Error, TimeoutError):
                return await asyncio.wait_for(outpost.peer.call(verb), _PATIENCE)

        return await asyncio.gather(*map(ask, self._outposts()))

    def _follow(self, nodes: list[dict[str, Any]]) -> None:
        for kind, name in _RESOURCES.items():
            total = sum(int(node["Resources"].get(name, 0)) for node in nodes if node["Alive"])
            self._resize(kind, min(total, self._settings.workers or total))
        self._kinds = {*self._lost}

    def _resize(self, kind: str, wanted: int) -> None:
        """An actor that no node has room for is given up, or it would make an autoscaler add one."""
        seats = self._seats[kind]
        for _ in range(0 if self._is_draining else wanted - len(seats)):
            seats.append(seat := _Seat(kind))
            seat.task = asyncio.create_task(self._keep(seat))
            seat.task.add_done_callback(report_failure)
            self._lost[kind] += 0
        for seat in [seat for seat in seats if not seat.outpost][: max(len(seats) - wanted, 0)]:
            seats.remove(seat)
            self._dismiss(seat)
            if seat.task:
                seat.task.cancel()

    def _dismiss(self, seat: _Seat) -> None:
        if seat.actor:
            aside(ray.kill, seat.actor)
        seat.actor = None

    async def _keep(self, seat: _Seat) -> None:
        while not self._is_draining:
            try:
                await self._hold_session(seat)
            except (Error, OSError, ray.exceptions.RayError) as error:
                cause = self._trouble[seat.kind] = _last_line(error)
                log(logging.ERROR, "actor_failed", backend=seat.kind, cause=cause, retry_in=_RETRY)
                self._dismiss(seat)
                await asyncio.sleep(_RETRY)

    async def _hold_session(self, seat: _Seat) -> None:
        needs = {"num_cpus": 0, "num_gpus": 1} if seat.kind == "cuda" else {"num_cpus": 1}
        seat.actor = seat.actor or self._create.options(**needs).remote()
        # This waits for as long as Ray has no place for the actor, or is restarting it.
        invitation = await seat.actor.invite.remote(seat.kind, self._terms())
        if invitation["version"] != version("kerndex"):
            raise Unavailable(
                f"the node {invitation['node']} has kerndex {invitation['version']}, and not {version('kerndex')}"
            )
        outpost = Outpost(invitation["node"], invitation["address"], self._holdings, self._settings.is_direct)
        outpost.on_change = self._changed
        await outpost.open(invitation["ticket"])
        seat.outpost = outpost
        self._trouble.pop(seat.kind, None)
        try:
            if self._is_draining:
                outpost.peer.tell("drain")
            if await outpost.peer.watch():
                self._dismiss(seat)
        finally:
            seat.outpost = None
            outpost.peer.close()
            self._changed()
        if not self._is_draining:
            self._lost[seat.kind] += 1
            log(logging.WARNING, "actor_lost", backend=seat.kind, node=outpost.node)

    def _terms(self) -> dict[str, Any]:
        settings, limits = self._settings, self._settings.limits
        terms = {name: getattr(settings, name) for name in ("spares", "confined", "readable", "passed")}
        return terms | {
            "limits": limits.model_dump(include={*limits.model_fields_set, "body"}),
            "level": current_level(),
        }

    def _changed(self) -> None:
        for kind, seats in self._seats.items():
            open_ones = (seat.outpost for seat in seats if seat.outpost)
            self._manned[kind] = [each for each in open_ones if each.post(kind).has_started or each.post(kind).failure]
        self.on_change()


def _last_line(error: Exception) -> str:
    """Ray's errors have the whole traceback from the node."""
    return str(error).strip().rpartition("\n")[2][:500]
