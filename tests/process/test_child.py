"""A real child: messages of any size, either side's death, and stopping."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from paceline.process import Child, Poller, ProcessContext, child_environment
from tests.server.launch import is_gone, wait_for

ECHO = """
import os, time
from paceline.process import run_child

def main(channel, word):
    for message in channel:
        if message == b"fork" and not (pid := os.fork()):
            time.sleep(600)
        channel.send(pid if message == b"fork" else message + word.encode())
    return 7

run_child(main, bytes)
"""
LARGE = bytes(range(256)) * 2**14  # many times a socket's buffer


@pytest.fixture
def context(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    environment = child_environment()
    environment["PYTHONPATH"] += os.pathsep + str(tmp_path)
    return ProcessContext(str(tmp_path), environment)


@pytest.fixture
def child(context):
    child = Child("echo", bytes | int, context, ["!"])
    yield child
    child.hang_up(0)
    child.wait_until_gone()
    child.channel.close()


def test_large_messages_cross_in_order_under_a_poller_and_a_loop(child):
    sent, received = [LARGE, b"", LARGE[1:]], []
    (poller := Poller()).add(child.channel, "echo")
    for message in sent:
        child.channel.send(message)
    while len(received) < 3:
        for channel, _ in poller.readable(poller.wait(1)):
            received += channel.receive()
    poller.remove(child.channel)

    async def again():
        loop = asyncio.get_running_loop()
        child.channel.join_loop(loop, lambda: received.extend(child.channel.receive()))
        for message in sent:
            child.channel.send(message)
        while len(received) < 6:
            await asyncio.sleep(0.01)

    asyncio.run(again())
    assert received == [message + b"!" for message in sent] * 2


def test_a_child_outlasts_sigterm_and_exits_when_hung_up_on(child):
    child.channel.send(b"a")
    assert child.channel.receive_all(wait=True) == [b"a!"]
    os.kill(child.pid, signal.SIGTERM)
    child.hang_up(60)
    child.wait_until_gone()
    assert child.how_it_ended() == "exited with status 7"
    child.channel.send(b"to nobody")
    assert child.channel.receive() is None


def test_a_frozen_child_is_killed_with_its_descendants_after_its_grace(child):
    child.channel.send(b"fork")
    grandchild = psutil.Process(*child.channel.receive_all(wait=True))
    os.kill(child.pid, signal.SIGSTOP)
    child.hang_up(0.1)
    child.wait_until_gone()
    assert child.how_it_ended().startswith("was killed") and is_gone(grandchild)


PARENT = """
import time
from paceline.process import Child, ProcessContext
child = Child("echo", int, ProcessContext.now(), ["!"])
child.channel.send(b"fork")
print(child.pid, *child.channel.receive_all(wait=True), flush=True)
time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a frozen child is left")
def test_a_killed_parent_takes_even_frozen_descendants_along(context):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=context.environment) as parent:
        try:
            family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
            for process in family:
                process.suspend()
        finally:
            parent.kill()
    wait_for(lambda: all(map(is_gone, family)), 30)
    assert len(family) == 2
