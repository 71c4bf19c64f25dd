"""Dispatch as a state machine: when a group starts, and which finished group joins the batch next.

Step `s` trains the weights of version `s - 1`, so a group started at version `v` is fresh up to step
`v + 1 + max_off_policy_steps`. Nothing here waits, and time is only what the caller says it is.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from treadle.orchestrator.config import OrchestratorConfig
from treadle.orchestrator.ledger import Ticket

_SPARE_GROUPS = 2
"""This many groups can be slow without holding up a step, however small the batch."""
_REMEMBERED_GROUPS = 256
_STRAGGLER_MARGIN = 1.5


class Demand(NamedTuple):
    """The batch being filled, in episodes. For batches by tokens these are estimates."""

    step: int
    room: float
    batch_size: float


@dataclass
class _Flight:
    ticket: Ticket
    last_fresh_step: float
    started: float
    is_finished: bool = False


class _Pace:
    """Whether sampling keeps up with the trainer. While it does, running further ahead would only age the batches."""

    def __init__(self) -> None:
        self._calm_steps = 0
        self._calm_steps_needed = 2

    @property
    def keeps_up(self) -> bool:
        return self._calm_steps >= self._calm_steps_needed

    def note_calm_step(self) -> None:
        self._calm_steps += 1

    def note_delay(self) -> None:
        if self.keeps_up:
            self._calm_steps_needed *= 2  # Each such mistake costs a wait, so uneven runs must soon stop making it.
        self._calm_steps = 0


class Dispatcher:
    def __init__(
        self, config: OrchestratorConfig, max_steps: int, issue: Callable[[], Ticket], never_stale: Collection[str] = ()
    ) -> None:
        self._config = config
        self._max_steps = max_steps
        self._issue = issue
        self._never_stale = never_stale
        self._flights: dict[int, _Flight] = {}
        """The groups that are started and not yet taken, oldest first."""
        self._durations: deque[float] = deque(maxlen=_REMEMBERED_GROUPS)
        self._newest_taken = -1
        self._warm_sources: set[str] = set()
        self._warmup_end = math.inf
        self._pace = _Pace()
        self._version = -1

    def start(self, demand: Demand, version: int, now: float) -> list[Ticket]:
        """The groups to start now, while the engine serves `version`."""
        self._warmup_end = min(self._warmup_end, now + self._config.timeout.warmup)
        if version != self._version:
            self._version = version
            if all(flight.is_finished for flight in self._flights.values()):
                self._pace.note_calm_step()
            else:
                self._pace.note_delay()
        started = []
        last_fresh_step = version + 1 + self._config.max_off_policy_steps
        while demand.step <= self._max_steps and self._wants_more(demand, last_fresh_step):
            ticket = self._issue()
            deadline = math.inf if ticket.source in self._never_stale else last_fresh_step
            self._flights[ticket.number] = _Flight(ticket, deadline, now)
            started.append(ticket)
        return started

    def finish(self, ticket: Ticket, now: float) -> None:
        flight = self._flights[ticket.number]
        flight.is_finished = True
        self._durations.append(now - flight.started)
        self._warm_sources.add(ticket.source)

    def take(self, demand: Demand, now: float) -> Ticket | None:
        """The oldest finished group, or None if the batch should wait. Time alone can end that wait."""
        older: list[_Flight] = []
        for flight in self._flights.values():
            if not flight.is_finished:
                older.append(flight)
            elif older and self._must_wait(flight, older, demand, now):
                break
            else:
                self._newest_taken = max(self._newest_taken, flight.ticket.number)
                return self._flights.pop(flight.ticket.number).ticket
        self._pace.note_delay()
        return None

    def is_complete(self, demand: Demand) -> bool:
        """On-policy, a batch takes all that was started for it, since the next step could not."""
        return demand.room <= 0 and not (self._is_on_policy and self._flights)

    @property
    def _is_on_policy(self) -> bool:
        return self._config.max_off_policy_steps == 0

    def _wants_more(self, demand: Demand, last_fresh_step: int) -> bool:
        flights = list(self._flights.values())
        usable = [flight for flight in flights if flight.last_fresh_step >= demand.step]
        if self._pace.keeps_up and _episodes(usable) >= demand.room:
            return False
        # A group that younger ones have overtaken no longer counts as lookahead, so another starts in its place.
        on_time = [flight for flight in usable if flight.is_finished or flight.ticket.number > self._newest_taken]
        lookahead = min(self._config.lookahead_batches * demand.batch_size, _places(demand, self._max_steps))
        return (
            _episodes(flights) < (self._config.max_inflight_episodes or math.inf)
            and _episodes(usable) < _places(demand, last_fresh_step)
            and _episodes(on_time[:-_SPARE_GROUPS]) < lookahead
        )

    def _must_wait(self, finished: _Flight, older: list[_Flight], demand: Demand, now: float) -> bool:
        """Whether `finished` would pass a source that is warming up, or take an older group's last fresh place."""
        if self._is_on_policy:
            return True  # Batches follow the ledger's order, not that of arrival, so a run can be repeated.
        if finished.last_fresh_step < demand.step:
            return False
        rest = demand._replace(room=max(0, demand.room - finished.ticket.size))
        patience = self._patience(now)
        warming = (flight for flight in older if flight.ticket.source not in self._warm_sources)
        if now < self._warmup_end and any(now - flight.started < patience for flight in warming):
            return True
        queued = 0
        for flight in older:
            if demand.step <= flight.last_fresh_step <= self._max_steps and now - flight.started < patience:
                if queued >= _places(rest, flight.last_fresh_step):
                    return True
                queued += flight.ticket.size
        return False

    def _patience(self, now: float) -> float:
        """The age at which a group is a straggler: well past the duration of all but the slowest few.

        Running groups count at their present age, so that slow ones are known to be common before any has finished.
        """
        running = [now - flight.started for flight in self._flights.values() if not flight.is_finished]
        durations = [*self._durations, *running]
        slowest = max(_SPARE_GROUPS, int(self._config.straggler_fraction * len(durations)))
        if slowest >= len(durations):
            return 0
        return _STRAGGLER_MARGIN * heapq.nlargest(slowest + 1, durations)[-1]


def _places(demand: Demand, last_step: float) -> float:
    """How many more episodes the batches up to `last_step` hold."""
    return demand.room + (last_step - demand.step) * demand.batch_size


def _episodes(flights: list[_Flight]) -> int:
    return sum(flight.ticket.size for flight in flights)
