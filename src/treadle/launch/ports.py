"""Ports for a local run, held from the moment they are chosen so that two launchers never choose the same."""

import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from treadle.core.errors import RunError, UsageError
from treadle.launch.config import RunConfig
from treadle.launch.plan import LOOPBACK, Ports, local_env_offsets

# Below the range from which systems give ports to outgoing connections, which could take one before its server binds.
_SPARE_PORTS = range(20000, 32000)
_ATTEMPTS = 200


@contextmanager
def reserve_ports(config: RunConfig) -> Iterator[Ports]:
    """A default that is taken gives way to another port. One that the user chose is an error."""
    preferred = Ports.preferred(config)
    chose_base = config.orchestrator.env_server_base_port is not None
    with ExitStack() as held:
        base_flag = "--orchestrator.env-server-base-port" if chose_base else None
        env_base = _reserve(held, preferred.env_base, local_env_offsets(config), base_flag)
        engine = _reserve(held, preferred.engine, [0], "--inference.port" if config.inference.port else None)
        yield Ports(env_base=env_base, trainer=_reserve(held, preferred.trainer, [0], None), engine=engine)


def _reserve(held: ExitStack, base: int, offsets: list[int], chosen_by: str | None) -> int:
    for _ in range(_ATTEMPTS):
        with ExitStack() as attempt:
            taken = next((base + offset for offset in offsets if not _claim(attempt, base + offset)), None)
            if taken is None:
                held.push(attempt.pop_all())
                return base
        if chosen_by:
            raise UsageError(f"port {taken} is in use or not allowed; choose another with {chosen_by}, or unset that")
        base = random.SystemRandom().choice(_SPARE_PORTS)
    raise RunError(f"found no free port between {_SPARE_PORTS.start} and {_SPARE_PORTS.stop}")


def _claim(held: ExitStack, port: int) -> bool:
    # The TCP port must stay free for the server, so its UDP twin is the lock. The system frees it however we end.
    try:
        held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, port))
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError):
        return False
    return True
