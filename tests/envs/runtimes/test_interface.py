"""What every runtime must do."""

import asyncio
import resource

import psutil
import pytest

from tests.support.runtimes import Sleeper, needs_bubblewrap, shell, started
from tests.support.waiting import wait_until
from treadle.envs.runtimes.base import Completed, RuntimeFailure


@pytest.fixture(params=["subprocess", pytest.param("sandbox", marks=needs_bubblewrap), "docker"])
def settings(request):
    return request.getfixturevalue("stand_in_engine") if request.param == "docker" else {"type": request.param}


async def test_a_command_gets_its_input_and_gives_its_output_and_status(settings):
    async with started(**settings) as runtime:
        script = r'cat; printf "%s\377" "$WORD" > /dev/stderr; exit 3'
        done = await shell(runtime, script, stdin="é" * 20_000, env={"WORD": "it's $HOME\n"})
        assert done == Completed(3, "é" * 20_000, "it's $HOME\n\ufffd")
        assert (await runtime.run(["no-such-program"])).status == 127
        with pytest.raises(RuntimeFailure, match="takes a list"):
            await runtime.run("ls -l")
    with pytest.raises(RuntimeFailure, match="has stopped"):
        await runtime.run(["true"])


async def test_only_named_variables_are_passed_on(settings, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", "planted-secret")
    monkeypatch.setenv("WANTED", "wanted-value")
    async with started(**settings, env_vars=["WANTED"]) as runtime:
        variables = (await runtime.run(["env"])).stdout
    assert "WANTED=wanted-value" in variables and "planted-secret" not in variables
    with pytest.raises(RuntimeFailure, match="NOT_SET_ANYWHERE"):
        async with started(**settings, env_vars=["NOT_SET_ANYWHERE"]):
            pass


async def test_files_go_in_and_out_unchanged(settings):
    data = bytes(range(256)) * 1000
    async with started(**settings, max_file_mb=1) as runtime:
        await runtime.put("a b/-c/data", data)
        await shell(runtime, "cp 'a b/-c/data' copy; mkfifo pipe")
        assert await runtime.get("copy") == data
        await runtime.put("large", data * 5)
        for not_fetched in ("missing", "a b", "pipe", "large"):
            with pytest.raises(OSError):
                await runtime.get(not_fetched)
        for path in ("../outside", "/outside", ""):
            with pytest.raises(ValueError, match="relative to the work folder"):
                await runtime.put(path, "text")


async def test_put_and_get_follow_no_planted_link(settings, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("planted")
    async with started(**settings) as runtime:
        assert (await shell(runtime, f"ln -s {outside}/secret file && ln -s {outside} folder")).status == 0
        for path in ("file", "folder/secret"):
            with pytest.raises(OSError):
                await runtime.get(path)
        for path in ("folder/secret", "folder/new/file"):
            with pytest.raises(OSError):
                await runtime.put(path, "changed")
        await runtime.put("file", "changed")
        assert await runtime.get("file") == b"changed"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("secret", "planted")]


async def test_long_output_keeps_its_two_ends_and_says_so(settings):
    async with started(**settings, max_output_bytes=4096) as runtime:
        done = await runtime.run(["seq", "200000"])
    assert done.was_cut and done.status == 0 and len(done.stdout) < 4200
    assert done.stdout.startswith("1\n2\n") and done.stdout.endswith("\n200000\n") and "bytes left out" in done.stdout


async def test_a_command_is_ended_at_its_deadline_with_its_children(settings):
    sleeper = Sleeper()
    async with started(**settings, timeout=0.5) as runtime:
        script = f"trap '' TERM; {sleeper} & echo begun; {sleeper}"
        done = await shell(runtime, script)
        if not done.stdout:  # The machine was too busy even to start it.
            done = await shell(runtime, script, timeout=10)
        assert (done.timed_out, done.status, done.stdout) == (True, 137, "begun\n")
        wait_until(lambda: sleeper.count() == 0)
        assert (await runtime.run(["true"], timeout=60)).status == 0


async def test_a_worker_out_of_open_files_is_not_taken_for_the_agents_doing(settings):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with started(**settings) as runtime:
        await runtime.put("file", "text")
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            attempts = runtime.run(["true"]), runtime.put("file", "text"), runtime.get("file")
            outcomes = await asyncio.gather(*attempts, return_exceptions=True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [type(outcome) for outcome in outcomes] == [RuntimeFailure] * 3


async def test_stopping_ends_commands_and_leaves_nothing(settings, scratch):
    sleeper, descriptors = Sleeper(), psutil.Process().num_fds()
    async with started(**settings) as runtime:
        running = asyncio.create_task(shell(runtime, f"mkdir -p a/b; chmod 500 a; {sleeper}"))
        await asyncio.to_thread(wait_until, sleeper.count)
    await asyncio.wait([running])
    wait_until(lambda: sleeper.count() == 0)
    assert not list(scratch.iterdir())
    assert psutil.Process().num_fds() <= descriptors
