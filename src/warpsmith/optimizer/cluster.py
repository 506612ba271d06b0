"""Evaluators on a Ray cluster, as one actor for each GPU. The planner and the workers stay on this machine."""

import logging
import os
import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from warpsmith.errors import DeviceError, WarpsmithError
from warpsmith.judge.isolation import SandboxPolicy
from warpsmith.optimizer.evaluator import EvalRequest, Evaluator, EvaluatorLost, EvaluatorPool
from warpsmith.optimizer.task import Outcome

_MAX_CONCURRENCY = 64  # the requests that one actor may have in progress


class RayPool(EvaluatorPool):
    """A pool of Ray actors. Nodes may join and leave while the job runs."""

    evaluator: type = Evaluator

    def __init__(
        self, address: str, device: str, report: Callable[[str, str], None], sandbox: SandboxPolicy = "required"
    ) -> None:
        super().__init__(report)
        self._address, self._device, self._sandbox = address, device, sandbox
        self._ray: Any = None

    def open(self) -> None:
        _check_reachable(self._address)
        # Otherwise a thread's late call, after `shutdown`, makes Ray join any cluster that it finds, or start one.
        os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
        try:
            import ray
        except ImportError:
            raise WarpsmithError("a plan with a cluster needs Ray; `pip install 'warpsmith[ray]'` adds it") from None
        try:
            ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise DeviceError(f"the cluster at {self._address} cannot be joined: {error}") from None
        self._ray = ray
        if not self.devices():
            raise DeviceError(f"the cluster at {self._address} has no GPU; add a node with one, or set `device: cpu`")
        super().open()

    def close(self) -> None:
        super().close()
        if self._ray:
            self._ray.shutdown()

    def devices(self) -> list[Hashable]:
        """Returns a (node, GPU) pair for each GPU. On a cluster with none, `device: cpu` gets one evaluator a node."""
        nodes = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in self._ray.nodes() if node["Alive"]}
        if self._device == "cpu" and not any(nodes.values()):
            return [(node, None) for node in nodes]
        return [(node, gpu) for node, count in nodes.items() for gpu in range(count)]

    def start(self, device_id: Hashable) -> "_Actor":
        assert isinstance(device_id, tuple)
        node, gpu = device_id
        options = {
            "num_cpus": 0,
            "num_gpus": 0 if gpu is None else 1,
            "max_concurrency": _MAX_CONCURRENCY,
            "scheduling_strategy": self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False),
        }
        evaluator = self._ray.remote(self.evaluator).options(**options)
        return _Actor(self._ray, evaluator.remote(self._device, self._sandbox))


class _Actor:
    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray, self._handle = ray, handle
        self._ping = handle.ready.remote()
        self._open = False

    def ready(self) -> bool:
        """Whether the actor has opened its device. A ping is always in flight, so an idle actor's death is noticed."""
        if self._ray.wait([self._ping], timeout=0)[0]:
            try:
                self._ray.get(self._ping)
            except self._ray.exceptions.RayError as error:
                if self._open:
                    raise EvaluatorLost("a judge died, and is replaced") from None
                raise DeviceError(f"a judge cannot start: {str(error).strip().splitlines()[-1]}") from None
            self._open, self._ping = True, self._handle.ready.remote()
        return self._open

    def evaluate(self, request: EvalRequest) -> Outcome:
        try:
            outcome: Outcome = self._ray.get(self._handle.evaluate.remote(request))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), WarpsmithError):
                raise WarpsmithError(str(cause)) from None
            self.close()  # even if it is alive, the fault may have corrupted it
            raise EvaluatorLost from None
        return outcome

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone
            self._ray.kill(self._handle)


def _check_reachable(address: str) -> None:
    """Refuse a wrong address at once. Ray would retry it for minutes, or start a cluster for the word `local`."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it should be HOST:PORT, as `ray start --head` prints it")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise DeviceError(f"no cluster answers at {address}: {error}") from None
