"""A job's stations: which are alive, and which takes the next order."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

from warpsmith.judge import Status
from warpsmith.optimizer.station import Order
from warpsmith.optimizer.task import Outcome, TurnOver

_TRIES = 3  # an order that outlives this many stations is what kills them
_TENDING_SECONDS = 1.0
_ROUNDS_TO_NOTICE = 3  # a station may have answered one just before it died


class StationLost(Exception):
    """Its process or its node died."""


class Link(Protocol):
    """To one station. Each call may raise `StationLost`."""

    def ready(self) -> bool:
        """Never waits. It raises the station's own error if that could not open its device."""

    def evaluate(self, order: Order) -> Outcome: ...

    def close(self) -> None: ...


class Pool(ABC):
    """Keeps a station in every seat, and gives the order of one that dies to another."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._links: dict[Hashable, Link] = {}
        self._load: Counter[Link] = Counter()  # the orders in hand, of those that are ready
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._tender = threading.Thread(target=self._keep_tending, name="pool", daemon=True)

    @abstractmethod
    def seats(self) -> list[Hashable]:
        """One for each device that there is now."""

    @abstractmethod
    def start(self, seat: Hashable) -> Link: ...

    @property
    def size(self) -> int:
        return len(self._load)

    def open(self) -> None:
        """Wait for the first station. Its failure is the job's; later ones are only reported."""
        while not self._load:
            self._tend(patient=False)
            self._closed.wait(0.05)
        self._tender.start()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._tender.is_alive():
            self._tender.join()
        while self._links:
            self._links.popitem()[1].close()

    def evaluate(self, order: Order) -> Outcome:
        for _ in range(_TRIES):
            with self._changed:
                self._changed.wait_for(lambda: self._load or self._closed.is_set())
                if self._closed.is_set():
                    break
                link = min(self._load, key=self._load.__getitem__)
                self._load[link] += 1
            try:
                return link.evaluate(order)
            except StationLost:
                with self._changed:
                    del self._load[link]
            except Exception:
                if not self._closed.is_set():  # closing may take anything from under a link
                    raise
            finally:
                with self._changed:
                    if link in self._load:
                        self._load[link] -= 1
            # Stations die together. Let the others be found out, or this order would be blamed for them too.
            self._closed.wait(_ROUNDS_TO_NOTICE * _TENDING_SECONDS)
        if self._closed.is_set():
            raise TurnOver
        return Outcome(status=Status.RUNTIME_ERROR, reason=f"{_TRIES} judges died while they had it")

    def _keep_tending(self) -> None:
        while not self._closed.wait(_TENDING_SECONDS):
            try:
                self._tend(patient=True)
            except Exception as error:
                self._report("judges", f"cannot be reached: {error}")

    def _tend(self, *, patient: bool) -> None:
        seats = self.seats()
        for seat in seats:
            if seat not in self._links:
                self._links[seat] = self.start(seat)
        for seat, link in list(self._links.items()):
            try:
                if seat not in seats:
                    raise StationLost("a judge's node has left the cluster")
                if link.ready():
                    with self._changed:
                        self._load.setdefault(link, 0)
                        self._changed.notify_all()
            except Exception as error:
                if not patient:
                    raise
                with self._changed:
                    del self._load[link]
                self._links.pop(seat).close()
                self._report("judges", str(error))
