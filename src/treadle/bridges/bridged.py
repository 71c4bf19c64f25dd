"""What the two bridges to verifiers have in common."""

from collections.abc import AsyncIterator

from treadle.bridges.guest import Guest
from treadle.bridges.switchboard import Switchboard
from treadle.core.config import Table
from treadle.core.trace import Trace
from treadle.envs.taskset import Taskset


class BridgedTaskset(Taskset):
    """Its tasks only describe verifiers' own, which stay in the guest and are played there by index."""

    guest: Guest
    switchboard: Switchboard

    async def lifespan(self) -> AsyncIterator[None]:
        self.switchboard = Switchboard(self.config.stall_timeout)
        async with self.guest.watched(), self.switchboard.listening():
            yield


def note_ending(trace: Trace, outcome: Table) -> None:
    """A limit of Treadle's that ended the run comes before whatever verifiers made of that."""
    if trace.stop_reason is None:
        trace.stop_reason, trace.is_truncated = outcome["stop_reason"], outcome["is_truncated"]
