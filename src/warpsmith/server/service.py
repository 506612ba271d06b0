"""Start and stop. The engine stays on the thread that loaded it, and Uvicorn gets a new one."""

import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FrameType

import uvicorn

from warpsmith.chat import Engine
from warpsmith.errors import ArgumentError
from warpsmith.server.app import build_app
from warpsmith.server.connection import KEEP_ALIVE_SECONDS, Connection, Idle
from warpsmith.server.guard import Guard
from warpsmith.server.handler import AppState
from warpsmith.server.prepare import Defaults, Preparer
from warpsmith.server.worker import Worker

_DRAIN_SECONDS = 600
_SPARE_CONNECTIONS = 256  # idle ones, beyond one for each request that may be open
# How long the engine's thread may wait for the interpreter's lock. Python's own 5 ms is several decode steps.
_SWITCH_SECONDS = 0.0002


def bind(host: str, port: int) -> socket.socket:
    """Claim an address, so that a clash shows before a model is loaded. Port 0 takes any that is free."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if TCP is named here
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {error}; try another --host or --port") from None
    return listener


class Service:
    def __init__(
        self,
        name: str,
        engine: Engine,
        listener: socket.socket,
        *,
        api_keys: Sequence[str],
        max_requests: int,
        defaults: Defaults | None = None,
    ) -> None:
        """Warms the engine up and then listens. Connections wait until `run`."""
        engine.core.warm_up()
        self._listener, self._worker = listener, Worker(engine.core)
        guard = Guard(api_keys, loopback=self.is_local)
        self._state = AppState(name, Preparer(engine, defaults or Defaults()), self._worker, guard, max_requests)
        config = uvicorn.Config(
            build_app(self._state),
            http=partial(Connection, Idle(max_requests + _SPARE_CONNECTIONS)),  # type: ignore[arg-type]
            loop="asyncio",
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        config.load()
        self._http = uvicorn.Server(config)
        try:
            listener.listen(config.backlog)
        except OSError as error:  # another server bound it too, and was ready first
            raise ArgumentError(f"cannot listen on {self.url}: {error}; try another --port") from None

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self._listener.getsockname()[0]).is_loopback

    def configure_process(self) -> None:
        """Sets up a process that does nothing but serve. Call it on the main thread."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()  # a full collection over PyTorch's objects would stall every stream
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        """Serve until `stop`."""
        with self._state.preparers, self._state.compilers, ThreadPoolExecutor(1, "http") as thread:
            serving = thread.submit(self._http.run, [self._listener])
            serving.add_done_callback(lambda _: self._worker.close())
            try:
                self._worker.run(on_broken=self.stop)
            finally:
                self._http.should_exit = self._http.force_exit = True
        serving.result()

    def stop(self) -> None:
        """Take no more requests, and let `run` return when those that it has are answered."""
        self._http.should_exit = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop()
        for again in (signal.SIGINT, signal.SIGTERM):
            signal.signal(again, signal.SIG_DFL)  # a second one ends the process at once
