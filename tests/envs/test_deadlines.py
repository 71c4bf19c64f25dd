import asyncio
import re
import signal
import time
from contextlib import contextmanager, suppress

import pytest

import treadle as td
from tests.support.envs import Echo, in_order, play, request, runner_for
from tests.support.scripted import tool_call


def spin():
    while True:
        with suppress(Exception):
            sum(range(100))


async def spin_after_await():
    await asyncio.sleep(0)
    spin()


def swallow_everything():
    with suppress(BaseException):
        time.sleep(600)
    return 0


STUCK = {
    "swallows the interrupt": swallow_everything,
    "spins": spin,
    "sleeps": lambda: time.sleep(600),
    "backtracks": lambda: re.match(r"(a+)+b", "a" * 80),
    "spins in async code": spin_after_await,
    "waits": lambda: asyncio.Future(),
}


def stuck_on_first_task(body):
    class Stuck(Echo):
        @td.reward
        def score(self, task):
            return 1 if task.idx else body()

    return Stuck


@pytest.mark.timeout(60, method="thread")  # The usual alarm would itself end the hook, and hide a failure.
@pytest.mark.parametrize("how", STUCK)
async def test_a_stuck_reward_is_ended_and_later_episodes_run(how):
    async with runner_for(stuck_on_first_task(STUCK[how]), timeout={"hook": 0.4}) as runner:
        [stuck], [later] = await runner.run(request(0)), await runner.run(request(1))
    assert str(stuck.failure) == "HookTimeout: score did not finish in 0.4 s (--env.timeout.hook)"
    assert (stuck.reward, later.reward) == (None, 1)


async def test_a_spinning_hook_is_ended_off_the_main_thread_and_by_the_episodes_deadline():
    episode = await asyncio.to_thread(asyncio.run, play(stuck_on_first_task(spin), timeout={"episode": 0.4}))
    assert "score did not finish in 0.4 s (--env.timeout.episode)" in episode.failure.message


async def test_a_spinning_tool_fails_its_episode_and_not_one_that_it_held_up():
    waiting = asyncio.Event()

    class Tools(Echo):
        @td.tool
        async def work(self, task):
            if task.idx == 0:
                await waiting.wait()
                spin()
            waiting.set()
            await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)

    async with runner_for(Tools, in_order(tool_call("work", {}), "done"), timeout={"hook": 0.4}) as runner:
        [stuck], [other] = await asyncio.gather(runner.run(request(0)), runner.run(request(1)))
    assert (stuck.failure.type, other.failure) == ("HookTimeout", None)


@pytest.mark.timeout(60, method="thread")
async def test_a_reward_may_use_the_alarm_signal():
    def ring(*_):
        raise TimeoutError

    def checker():
        before = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            time.sleep(30)
        except TimeoutError:
            return 0.5
        finally:
            signal.signal(signal.SIGALRM, before)

    assert (await play(stuck_on_first_task(checker))).reward == 0.5


async def test_a_supervisor_is_told_of_one_stretch_at_a_time():
    watching = []

    @contextmanager
    def watch(name, seconds):
        watching.append((name, seconds))
        yield
        watching.pop()

    async def body():
        before = list(watching)
        await asyncio.sleep(0)
        return before == watching == [("score", 7)]

    assert (await play(stuck_on_first_task(body), watch=watch, timeout={"hook": 7})).reward == 1
    assert watching == []
