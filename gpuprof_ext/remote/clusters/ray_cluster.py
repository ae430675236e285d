"""Attaching to a whole Ray cluster: an actor on each node attaches to the workers there."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...api.jobs.reducing import connected_ray
from ...api.recording import settings_for
from ...model.errors import GpuprofError
from ...model.events import Events
from ...model.provenance import Process
from ..attach.flags import Selection
from ..attach.listener import RAY_NODE_VARIABLE, listen
from ..attach.listeners import Answer, Listeners, seconds_until_closed

_ENLISTING_SECONDS = 3
# For Ray to start a process on a node, or to carry its results here.
_RAY_SECONDS = 30
_ACTOR_FIELDS = ("ActorID", "ActorClassName", "Address", "JobID", "Name", "Pid")
HOW_WORKERS_LISTEN = 'start Ray with runtime_env={"worker_process_setup_hook": "gpuprof_ext.listen"}'
_NOT_LISTENING = f"this Ray actor does not listen, and is busy or another process's; {HOW_WORKERS_LISTEN}"


class _Node:
    """Runs as the actor."""

    def __init__(self, chosen: Selection, options: Mapping[str, Any]) -> None:
        self._listeners = Listeners(chosen._replace(ray_node=os.environ.get(RAY_NODE_VARIABLE)), options)

    def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._listeners, method)(*arguments)
        return list(result) if isinstance(result, Iterator) else result


class RayAttachment:
    """Has the methods of `Listeners`."""

    def __init__(self, chosen: Selection, options: Mapping[str, Any]) -> None:
        self._ray = connected_ray()
        self._is_client = self._ray.util.client.ray.is_connected()
        self._chosen, self._options = chosen, dict(options)
        self._settings = settings_for(options)
        self._nodes: dict[str, Any] = {}
        self._hosts: dict[str, str] = {}
        self._actors: list[Mapping[str, Any]] = []
        self._failures: list[Answer] = []
        self._window_seconds = 0.0

    def dump(self) -> list[tuple[int, bytes]]:
        self._reach_nodes()
        return [dump for dumps in self._everywhere("dump") for dump in dumps]

    def prepare(self, follows: bool) -> None:
        self._reach_nodes()
        self._everywhere("prepare", follows)

    def begin(self, start_ns: int | None) -> None:
        self._everywhere("begin", start_ns)
        if start_ns is not None:
            self._window_seconds = seconds_until_closed(self._settings, start_ns)

    def finish(self) -> Iterator[Events]:
        for parts in self._everywhere("finish", extra_seconds=self._window_seconds):
            yield from parts

    def answers(self) -> list[Answer]:
        found = [answer for answers in self._everywhere("answers") for answer in answers]
        heard = {answer.process.pid: answer for answer in found if answer.state != "absent"}
        unasked = [
            Answer(
                Process(actor["Pid"], self._hosts[node], actor["ActorClassName"]), "absent", _NOT_LISTENING
            )
            for actor in self._actors
            if actor["Pid"] not in heard and (node := actor["Address"]["NodeID"]) in self._nodes
            if not self._chosen.job_id and (not self._chosen.pids or actor["Pid"] in self._chosen.pids)
        ]
        accounted = heard.keys() | {answer.process.pid for answer in unasked}
        # Every node reports the pids that it does not have.
        nowhere = {a.process.pid: a for a in found if a.process.pid not in accounted}
        return [*(a for a in found if a.state != "absent"), *unasked, *nowhere.values(), *self._failures]

    def close(self) -> None:
        closing = [node.call.remote("close") for node in self._nodes.values()]
        _done(closing, _ENLISTING_SECONDS)
        for node in self._nodes.values():
            self._ray.kill(node)
        self._nodes = {}

    def _reach_nodes(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._hosts = {
            node["NodeID"]: node["NodeManagerHostname"] for node in self._ray.nodes() if node["Alive"]
        }
        self._actors = self._in_cluster(_living_actors)
        for node in self._hosts:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = self._ray.remote(_Node).options(num_cpus=0, scheduling_strategy=there)
            self._nodes[node] = actor.remote(self._chosen, self._options)
        self._enlist_actors()

    def _enlist_actors(self) -> None:
        """Make the actors listen that this process can call. A busy one does so when its method returns."""
        # Ray's own, such as its job manager, and other drivers' actors are left alone.
        job = self._ray.get_runtime_context().get_job_id()
        own = [actor for actor in self._actors if actor["JobID"] == job]
        self._in_cluster(_enlist, _clients_handles(own) if self._is_client else _drivers_handles(own))

    def _in_cluster(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Under Ray Client this process is no part of the cluster, so a task acts for it."""
        if not self._is_client:
            return function(*arguments)
        try:
            task = self._ray.remote(num_cpus=0)(function)
            return self._ray.get(task.remote(*arguments), timeout=2 * _RAY_SECONDS + _ENLISTING_SECONDS)
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise GpuprofError(
                f"--ray needs gpuprof_ext on every node, and a task there failed: {cause}"
            ) from None

    def _everywhere(self, method: str, *arguments: Any, extra_seconds: float = 0) -> list[Any]:
        """A node that fails or stays silent is named in the answers, and the others go on."""
        calls = {node: actor.call.remote(method, *arguments) for node, actor in self._nodes.items()}
        deadline = time.monotonic() + extra_seconds + 2 * self._settings.timeout_ns / 1e9 + _RAY_SECONDS
        results = []
        for node, call in calls.items():
            try:
                results.append(self._ray.get(call, timeout=max(deadline - time.monotonic(), 0.1)))
            except self._ray.exceptions.RayError as error:
                self._ray.kill(self._nodes.pop(node))
                cause = str(error).strip().splitlines()[-1]
                self._failures.append(Answer(Process(0, self._hosts[node], "Ray node"), "failed", cause))
        return results


def _living_actors() -> list[Mapping[str, Any]]:
    actors = connected_ray()._private.state.actors(actor_state_name="ALIVE").values()
    others = (actor for actor in actors if actor["ActorClassName"] != _Node.__name__)
    # Some other fields are protobuf's, which cannot travel to a client.
    return [{field: actor[field] for field in _ACTOR_FIELDS} for actor in others]


def _drivers_handles(actors: list[Mapping[str, Any]]) -> list[Any]:
    ray, handles = connected_ray(), []
    by_id = ray._private.worker.global_worker.core_worker.get_actor_handle
    for actor in actors:
        with suppress(Exception):
            name, id = actor["Name"], ray.ActorID.from_hex(actor["ActorID"])
            handles.append(ray.get_actor(name) if name else by_id(id))
    return handles


def _clients_handles(actors: list[Mapping[str, Any]]) -> list[Any]:
    """The client keeps no list of them, and cannot make one from an id."""
    from ray.util.client.common import ClientActorHandle

    held = (each for each in gc.get_referrers(ClientActorHandle) if type(each) is ClientActorHandle)
    by_id = {}
    for handle in held:
        with suppress(Exception):  # its actor could not be created
            by_id[handle.actor_ref.hex()] = handle
    for actor in actors:
        with suppress(ValueError):  # its name is in another namespace
            if actor["Name"] and actor["ActorID"] not in by_id:
                by_id[actor["ActorID"]] = connected_ray().get_actor(actor["Name"])
    return [by_id[actor["ActorID"]] for actor in actors if actor["ActorID"] in by_id]


def _enlist(handles: list[Any]) -> None:
    """An actor that answers a trivial call is not busy, and gets the time that its imports take."""
    listening = {}
    for handle in handles:
        with suppress(Exception):
            call = handle.__ray_call__.options(concurrency_group="_ray_system")
            greeting = call.remote(id)
            listening[greeting] = call.remote(_listen)
    idle = _done(list(listening), _ENLISTING_SECONDS)
    _done([listening[greeting] for greeting in idle], _RAY_SECONDS)


def _done(calls: list[Any], seconds: float) -> list[Any]:
    return connected_ray().wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else []


def _listen(_actor: object) -> None:
    listen()
