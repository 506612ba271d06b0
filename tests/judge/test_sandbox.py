"""What each sandbox keeps from a solution, and what happens where there is none."""

import errno
import os
import socket
import subprocess
import sys
import textwrap
import uuid

import pytest

from tests.judge.cases import assert_status, python
from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.judge import Judge, isolation
from warpsmith.judge.isolation.fork_server import ForkServer
from warpsmith.judge.solution import solution_from_source

# Lets a program import `linux` and `seccomp` without their package, which would import PyTorch.
_WITHOUT_TORCH = f"""
import sys, types
sys.modules["warpsmith.judge.isolation"] = package = types.ModuleType("warpsmith.judge.isolation")
package.__path__ = {isolation.__path__}
"""


def allowed(verdict_on, *statements):
    """Those that a solution can run with no error from the system."""
    verdict = verdict_on(f"""
        import resource, socket
        def run(x, weight):
            for number, statement in enumerate({statements!r}):
                try:
                    exec(statement)
                    print("allowed", number)
                except OSError:
                    pass
            raise LookupError("all were tried")
    """)
    assert_status(verdict, "RUNTIME_ERROR", "all were tried")
    return [statement for number, statement in enumerate(statements) if f"allowed {number}\n" in verdict.log]


def test_the_users_files_are_neither_read_nor_changed(sandbox, verdict_on, tmp_path):
    key = tmp_path / "key"
    key.write_text("secret")
    before = key.stat()
    name = repr(str(key))
    reads = (f"open({name})", f"os.listdir({str(tmp_path)!r})", f"os.symlink({name}, 'soft'); open('soft')")
    writes = (f"open({name}, 'a')", f"os.truncate({name}, 0)", f"os.remove({name})", f"open({name} + '2', 'w')")
    moves = (f"os.link({name}, 'hard')", f"os.rename({name}, 'moved')")
    assert allowed(verdict_on, *reads, *writes, *moves, "open(torch.__file__, 'a')") == []
    allowed(verdict_on, f"os.chmod({name}, 0o777)", f"os.utime({name}, (0, 0))", f"os.chown({name}, 1, 1)")
    assert (key.stat(), list(tmp_path.iterdir())) == (before, [key])


def test_a_solution_has_what_compilers_and_drivers_need(sandbox, verdict_on):
    needs = (
        "os.mkdir('a'); open('a/b', 'w'); os.chmod('a/b', 0o644); os.replace('a/b', 'c')",
        "open(os.devnull, 'w'); open('/dev/urandom'); open('/proc/cpuinfo'); open('/proc/self/maps')",
        "os.write(os.open(f'/proc/self/task/{threading.get_native_id()}/comm', os.O_WRONLY | os.O_TRUNC), b'cuda')",
        "s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); s.bind(''); s.listen()",
        "socket.socketpair(); os.memfd_create('memory'); resource.getrlimit(resource.RLIMIT_AS)",
        "cpu = min(os.sched_getaffinity(0)); os.sched_setaffinity(0, [cpu]); assert os.sched_getaffinity(0) == {cpu}",
    )
    assert allowed(verdict_on, *needs) == list(needs)


def test_no_server_is_reached(sandbox, verdict_on, tmp_path):
    named, abstract, datagrams = str(tmp_path / "s"), f"\0{uuid.uuid4()}", str(tmp_path / "d")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(named, family=socket.AF_UNIX),
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        local.bind(datagrams)
        udp.bind(("127.0.0.1", 0))
        send = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'!', {udp.getsockname()})"
        reached = allowed(
            verdict_on,
            f"socket.create_connection({tcp.getsockname()})",
            *(f"socket.socket(socket.AF_UNIX).connect({address!r})" for address in (named, abstract)),
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'!', {datagrams!r})",
            send,
        )
        assert reached in ([], [send])  # under bubblewrap it goes to a network of its own
        with pytest.raises(BlockingIOError):
            udp.recv(1, socket.MSG_DONTWAIT)


def test_other_processes_are_out_of_reach(sandbox, verdict_on):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        files = (f"open('/proc/{other.pid}/{file}')" for file in ("cmdline", "environ", "mem"))
        limit = f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))"
        assert allowed(verdict_on, *files, limit, f"os.kill({other.pid}, 0)") == []


def test_other_processes_cannot_be_slowed(sandbox, verdict_on):
    def scheduling(pid):
        return os.getpriority(os.PRIO_PROCESS, pid), os.sched_getaffinity(pid), os.sched_getscheduler(pid)

    # Without root's capabilities, as a baseline's process is: the kernel itself guards a process that has more.
    program = "from warpsmith.judge.isolation import linux; linux.drop_privileges(keep_file_access=True); input('!')"
    command = [sys.executable, "-c", _WITHOUT_TORCH + program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.read(1) == b"!"
        before = scheduling(other.pid)
        allowed(
            verdict_on,
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            f"os.sched_setaffinity({other.pid}, [{min(before[1])}])",
            f"os.sched_setscheduler({other.pid}, os.SCHED_IDLE, os.sched_param(0))",
        )
        assert scheduling(other.pid) == before
        other.communicate(b"\n")


def test_no_capability_can_lift_the_sandbox(sandbox, verdict_on):
    verdict = verdict_on("def run(x, weight): raise LookupError(open('/proc/self/status').read())")
    permitted = int(verdict.reason.partition("CapPrm:")[2].split()[0], 16)
    assert permitted & ~(0b10 if sandbox == "Landlock" else 0) == 0  # there, root keeps CAP_DAC_OVERRIDE


def test_a_compiler_cannot_include_the_users_files(sandbox, judge, gate, tmp_path):
    (tmp_path / "key").write_text("#error secret")
    source = f'#include "{tmp_path}/key"\n'
    [verdict] = judge.check(gate, solution_from_source("a.cpp" if judge.device.type == "cpu" else "a.cu", source))
    assert_status(verdict, "COMPILE_ERROR")
    assert "secret" not in verdict.log


def test_the_filter_for_older_kernels_keeps_signals_inside():
    program = """
        import os, sys
        from warpsmith.judge.isolation import linux, seccomp
        linux.drop_privileges(keep_file_access=True)
        seccomp.install(seccomp.signals())
        os.kill(os.getpid(), 0)
        print("own", flush=True)
        os.kill(os.getppid(), 0)
    """
    command = [sys.executable, "-c", _WITHOUT_TORCH + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "own\n"
    assert f"[Errno {errno.EPERM}]" in done.stderr


def test_with_no_sandbox_a_solution_is_refused(gate, tmp_path, monkeypatch):
    monkeypatch.setattr(ForkServer, "_probe", lambda self, mechanism: f"{mechanism} is missing")
    with Judge("cpu") as judge, pytest.raises(DeviceError, match=r"Landlock is missing.*--sandbox none"):
        judge.check(gate, python(f"open('{tmp_path}/ran', 'w')\nrun = work"))
    assert not (tmp_path / "ran").exists()


def test_an_unknown_policy_is_refused():
    with pytest.raises(ArgumentError, match="sandbox is None"):
        Judge("cpu", sandbox=None)
