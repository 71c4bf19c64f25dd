"""What the docker runtime asks of its engine. No container runs here: the engine is a stand-in."""

import asyncio
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.runtimes import greeter, started
from treadle.envs.runtimes.base import RuntimeFailure
from treadle.envs.runtimes.relay import Relays


async def test_the_container_is_limited_and_removed(stand_in_engine, tmp_path):
    async with started(**stand_in_engine, memory_mb=256, mounts=[str(tmp_path)]) as runtime:
        await runtime.run(["true"], env={"KEY": "episode-key"})
    log = Path(f"{stand_in_engine['engine']}.log").read_text()
    start, *_, removal = (line.split() for line in log.splitlines())
    wanted = {"--network=none", "--http-proxy=false", "--memory=256m", f"--volume={tmp_path}:{tmp_path}:ro"}
    assert wanted <= set(start)
    assert removal == ["rm", "--force", "--volumes", start[start.index("--name") + 1]]
    assert "episode-key" not in log


async def test_a_lost_container_is_not_taken_for_a_failed_command(stand_in_engine):
    async with started(**stand_in_engine) as runtime:
        assert (await runtime.run(["sh", "-c", "echo Error: mine >&2; exit 125"])).status == 125
        Path(f"{stand_in_engine['engine']}.gone").touch()
        for attempt in (runtime.run(["true"]), runtime.get("file")):
            with pytest.raises(RuntimeFailure, match="no such container"):
                await attempt


@pytest.mark.parametrize(("change", "advice"), [({"image": None}, "runtime.image"), ({"engine": "absent"}, "install")])
async def test_what_is_missing_is_named(stand_in_engine, change, advice):
    with pytest.raises(RuntimeFailure, match=advice):
        async with started(**stand_in_engine | change):
            pass


async def test_the_mounted_socket_leads_to_the_real_one(scratch):
    relays = Relays()
    async with greeter(web.UnixSite, scratch / "real"):
        await relays.from_socket(scratch / "mounted", scratch / "real")
        reader, writer = await asyncio.open_unix_connection(scratch / "mounted")
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        assert (await reader.read()).endswith(b"hello")
        writer.close()
        relays.close()
