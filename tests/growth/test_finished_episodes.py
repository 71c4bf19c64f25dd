"""A worker must not keep an episode that it has handed on: a long one takes many megabytes."""

import asyncio
import gc
import sys
import weakref
from contextlib import suppress

import pytest

import treadle as td
from tests.support.envs import in_order, request, runner_for
from tests.support.scripted import tool_call
from treadle.envs.runtimes.local import Subprocess

ASK = """
import os, urllib.request
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = b'{"messages": [{"role": "user", "content": "hi"}]}'
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""
PROGRAM = {"id": "program", "command": [sys.executable, "-c", ASK]}
BASH_CALL = tool_call("bash", {"command": "true"})


class Watched(td.Taskset):
    """Its `tasks` are weak references to the task of each trace. A trace itself takes none."""

    def load(self):
        return [td.Task(prompt="hi")]

    def setup(self, trace):
        self.tasks.append(weakref.ref(trace.task))
        return {}


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.setattr(Watched, "tasks", [], raising=False)
    gc.disable()
    yield Watched.tasks
    gc.enable()


@pytest.mark.parametrize("keeps_processes", [False, True], ids=["sandbox", "container"])
@pytest.mark.parametrize(
    ("harness", "replies"),
    [({"id": "chat"}, ["done"]), ({"id": "bash"}, [BASH_CALL, "done"]), (PROGRAM, ["done"])],
    ids=["chat", "bash", "program"],
)
async def test_a_finished_episode_is_freed_at_once(tasks, monkeypatch, harness, replies, keeps_processes):
    monkeypatch.setattr(Subprocess, "keeps_processes", keeps_processes)
    agent = {"harness": harness, "runtime": {"type": "subprocess"}}
    async with runner_for(Watched, in_order(*replies), agent=agent) as runner:
        [episode] = await runner.run(request())
        assert (episode.failure, episode.traces[0].num_turns) == (None, len(replies))
        del episode
        await asyncio.sleep(0.05)

        assert [task() for task in tasks] == [None]


@pytest.mark.parametrize("slots", [[0], [0, 1]], ids=["alone", "in a group"])
async def test_a_cancelled_episode_is_freed_at_once(tasks, slots):
    asked = asyncio.Barrier(len(slots) + 1)

    async def model(messages):
        await asked.wait()
        await asyncio.sleep(60)

    async with runner_for(Watched, model) as runner:
        running = asyncio.create_task(runner.run(request(slots=slots)))
        await asyncio.wait_for(asked.wait(), 60)
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        del running
        await asyncio.sleep(0.05)

        assert [task() for task in tasks] == [None] * len(slots)
