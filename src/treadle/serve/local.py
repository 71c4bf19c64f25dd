"""An env server for one client, in that client's process. Its workers are processes of their own."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from treadle.core.config import to_table
from treadle.core.plugins import require_importable
from treadle.core.secrets import RedactingFormatter
from treadle.envs.config import EnvConfig
from treadle.serve.client import EnvClient
from treadle.serve.config import HostingConfig
from treadle.serve.pool import Pool
from treadle.serve.server import EnvServer


@asynccontextmanager
async def local_server(env: EnvConfig, hosting: HostingConfig, log: Path) -> AsyncIterator[EnvClient]:
    """Yields a client once the workers have loaded. What they print goes to `log`."""
    table = to_table(env)
    require_importable(table)
    # A request names an endpoint and the variable with its key, so other users of this host must not send any.
    token = secrets.token_bytes(16)
    timeout = hosting.silence_timeout
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output, _logging_to(log):
        async with (
            EnvServer(
                Pool(table, hosting, output), "tcp://127.0.0.1:0", token=token, silence_timeout=timeout
            ) as server,
            EnvClient(server.address, timeout=timeout, token=token) as client,
        ):
            serving = asyncio.create_task(server.serve())
            try:
                await client.info()
                yield client
            finally:
                serving.cancel()
                # Its error, if any, has reached the client.
                await asyncio.gather(serving, return_exceptions=True)


@contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    handler = logging.FileHandler(log, encoding="utf-8")
    handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("treadle.serve")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
