import sys
import threading
from unittest.mock import patch

import pytest

from tests.optimizer.rig import ScriptedPool, passed, wait_for
from warpsmith.errors import DeviceError
from warpsmith.optimizer import evaluator as pool_module
from warpsmith.optimizer.cluster import RayPool
from warpsmith.optimizer.evaluator import EvaluatorLost
from warpsmith.optimizer.task import TurnOver


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr(pool_module, "_HEALTH_CHECK_SECONDS", 0.005)
    pools = []

    def opened(*arguments):
        pools.append(ScriptedPool(*arguments))
        pools[-1].open()
        return pools[-1]

    yield opened
    for pool in pools:
        pool.close()


def die(*arguments):
    raise EvaluatorLost


def test_a_dead_evaluator_is_replaced_and_its_request_goes_to_another(opened):
    pool = opened(lambda request: passed(2), 2)
    dead = pool.started[0]
    dead.evaluate = die
    assert pool.evaluate(None).speedup == 2
    dead.ready = die
    wait_for(lambda: len(pool.started) == 3 and pool.size == 2)
    assert dead.closed


def test_a_request_is_not_blamed_for_evaluators_that_were_already_dead(opened, monkeypatch):
    pool = opened(lambda request: passed(2), 6)
    dead = pool.started[:5]

    def die_together(request):
        for handle in dead:
            handle.ready = die
        raise EvaluatorLost

    for handle in dead:
        handle.evaluate = die_together
    # The pause before another try lasts until they are found out, however busy this machine is.
    wait = pool._closed.wait
    caller = threading.current_thread()

    def pause(seconds):
        return wait_for(lambda: dead[-1].closed) if threading.current_thread() is caller else wait(seconds)

    monkeypatch.setattr(pool._closed, "wait", pause)
    assert pool.evaluate(None).speedup == 2


def test_a_request_that_kills_every_evaluator_is_rejected(opened):
    assert opened(die).evaluate(None).reason == "3 judges died while they had it"


def test_nodes_leave_and_join_and_a_request_waits_for_one(opened):
    pool, outcomes = opened(lambda request: passed(2)), []
    pool.places = []
    wait_for(lambda: pool.started[0].closed)
    waiting = threading.Thread(target=lambda: outcomes.append(pool.evaluate(None)))
    waiting.start()
    pool.places = ["new", "newer"]
    waiting.join()
    assert outcomes == [passed(2)]


def test_requests_spread_over_the_evaluators(opened):
    together, takers = threading.Barrier(3), []
    pool = opened(None, 3)
    for handle in pool.started:
        handle.evaluate = lambda request, handle=handle: (takers.append(handle), together.wait(60))
    threads = [threading.Thread(target=pool.evaluate, args=[None]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(takers) == set(pool.started)


def test_a_cluster_that_is_no_address_is_refused_before_ray_starts():
    with pytest.raises(DeviceError, match="it should be HOST:PORT"):
        RayPool("local", "cpu", print).open()


def test_closing_twice_closes_each_evaluator_once(opened):
    pool, closed = opened(None, 2), []
    for handle in pool.started:
        handle.close = lambda handle=handle: closed.append(handle)
    pool.close()
    pool.close()
    assert sorted(map(pool.started.index, closed)) == [0, 1]


def test_a_links_fault_only_ends_the_turn_if_the_pool_closed_under_it(opened):
    def fail(closes):
        if closes:
            pool.close()
        raise AttributeError

    pool = opened(fail)
    with pytest.raises(AttributeError):
        pool.evaluate(False)
    with pytest.raises(TurnOver):
        pool.evaluate(True)


def test_ray_is_told_on_import_never_to_connect_by_itself(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(
        "import os\nSEEN = os.environ['RAY_ENABLE_AUTO_CONNECT']\ndef init(*_, **__): raise OSError(f'saw {SEEN}')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "1")
    with patch.dict(sys.modules):
        sys.modules.pop("ray", None)
        with pytest.raises(DeviceError, match="saw 0"):
            RayPool("auto", "cpu", print).open()
