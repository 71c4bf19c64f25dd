"""A worker must not keep an episode that it has handed on: a long one takes many megabytes."""

import asyncio
import gc
import sys
import weakref

import pytest

import treadle as td
from tests.support.envs import in_order, request, runner_for
from tests.support.scripted import tool_call

ASK = """
import os, urllib.request
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = b'{"messages": [{"role": "user", "content": "hi"}]}'
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""
PROGRAM = {"id": "program", "command": [sys.executable, "-c", ASK]}
BASH_CALL = tool_call("bash", {"command": "true"})


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize(
    ("harness", "replies"),
    [({"id": "chat"}, ["done"]), ({"id": "bash"}, [BASH_CALL, "done"]), (PROGRAM, ["done"])],
    ids=["chat", "bash", "program"],
)
async def test_a_finished_episode_is_freed_at_once(harness, replies):
    class One(td.Taskset):
        def load(self):
            return [td.Task(prompt="hi")]

    agent = {"harness": harness, "runtime": {"type": "subprocess"}}
    async with runner_for(One, in_order(*replies), agent=agent) as runner:
        [episode] = await runner.run(request())
        assert (episode.failure, episode.traces[0].num_turns) == (None, len(replies))
        task = weakref.ref(episode.traces[0].task)  # A trace takes no weak reference.
        del episode
        await asyncio.sleep(0.05)

        assert task() is None
