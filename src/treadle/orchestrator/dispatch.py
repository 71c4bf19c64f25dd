"""Dispatch as a state machine: when a group starts, and which finished group joins the batch next.

Step `s` trains the weights of version `s - 1`, so a group started at version `v` is fresh up to step
`v + 1 + max_off_policy_steps`. Nothing here waits, and time is only what the caller says it is.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import NamedTuple

from treadle.orchestrator.config import OrchestratorConfig
from treadle.orchestrator.flights import Flight, Flights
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
        self._flights = Flights()
        self._durations: deque[float] = deque(maxlen=_REMEMBERED_GROUPS)
        self._is_warm: dict[str, bool] = {}
        """For each source that has been asked, whether it has answered."""
        self._warmup_end = math.inf
        self._pace = _Pace()
        self._version = -1

    def start(self, demand: Demand, version: int, now: float) -> list[Ticket]:
        """The groups to start now, while the engine serves `version`."""
        self._warmup_end = min(self._warmup_end, now + self._config.timeout.warmup)
        if version != self._version:
            self._version = version
            if all(flight.is_finished for flight in self._flights):
                self._pace.note_calm_step()
            else:
                self._pace.note_delay()
        started = []
        last_fresh_step = version + 1 + self._config.max_off_policy_steps
        while demand.step <= self._max_steps and self._wants_more(demand, last_fresh_step):
            ticket = self._issue()
            deadline = math.inf if ticket.source in self._never_stale else last_fresh_step
            self._flights.add(Flight(ticket, deadline, now))
            self._is_warm.setdefault(ticket.source, False)
            started.append(ticket)
        return started

    def finish(self, ticket: Ticket, now: float) -> None:
        self._durations.append(now - self._flights.finish(ticket).started)
        self._is_warm[ticket.source] = True

    def take(self, demand: Demand, now: float) -> Ticket | None:
        """The oldest finished group, or None if the batch should wait. Time alone can end that wait."""
        if (finished := self._flights.oldest_finished) and not self._must_wait(finished, demand, now):
            return self._flights.take_oldest_finished()
        self._pace.note_delay()
        return None

    def is_complete(self, demand: Demand) -> bool:
        """On-policy, a batch takes all that was started for it, since the next step could not."""
        return demand.room <= 0 and not (self._is_on_policy and self._flights)

    @property
    def _is_on_policy(self) -> bool:
        return self._config.max_off_policy_steps == 0

    def _wants_more(self, demand: Demand, last_fresh_step: int) -> bool:
        usable = self._flights.episodes(demand.step)
        if self._pace.keeps_up and usable >= demand.room:
            return False
        lookahead = min(self._config.lookahead_batches * demand.batch_size, _places(demand, self._max_steps))
        return (
            self._flights.episodes() < (self._config.max_inflight_episodes or math.inf)
            and usable < _places(demand, last_fresh_step)
            # A group that younger ones have overtaken no longer counts as lookahead, so another starts in its place.
            and self._flights.episodes_on_time(demand.step, _SPARE_GROUPS) < lookahead
        )

    def _must_wait(self, finished: Flight, demand: Demand, now: float) -> bool:
        """Whether `finished` would pass a source that is warming up, or take an older group's last fresh place."""
        if finished is next(iter(self._flights)):
            return False
        if self._is_on_policy:
            return True  # Batches follow the ledger's order, not that of arrival, so a run can be repeated.
        if finished.last_fresh_step < demand.step:
            return False
        rest = demand._replace(room=max(0, demand.room - finished.ticket.size))
        is_warming = now < self._warmup_end and not all(self._is_warm.values())
        if not is_warming and self._older_have_places(finished, rest):
            return False
        older = list(takewhile(lambda flight: flight is not finished, self._flights))
        patience = self._patience(now)
        if is_warming and any(
            not self._is_warm[each.ticket.source] and now - each.started < patience for each in older
        ):
            return True
        queued = 0
        for flight in older:
            if demand.step <= flight.last_fresh_step <= self._max_steps and now - flight.started < patience:
                if queued >= _places(rest, flight.last_fresh_step):
                    return True
                queued += flight.ticket.size
        return False

    def _older_have_places(self, finished: Flight, rest: Demand) -> bool:
        """Whether each group that may be older fits in a batch while fresh, even behind all that go stale no later."""
        last = finished.last_fresh_step
        return all(
            self._flights.episodes(rest.step, step) - finished.ticket.size * (step == last) <= _places(rest, step)
            for step in self._flights.last_fresh_steps
            if rest.step <= step <= min(last, self._max_steps)
        )

    def _patience(self, now: float) -> float:
        """The age at which a group is a straggler: well past the duration of all but the slowest few.

        Running groups count at their present age, so that slow ones are known to be common before any has finished.
        """
        running = [now - flight.started for flight in self._flights if not flight.is_finished]
        durations = [*self._durations, *running]
        slowest = max(_SPARE_GROUPS, int(self._config.straggler_fraction * len(durations)))
        if slowest >= len(durations):
            return 0
        return _STRAGGLER_MARGIN * heapq.nlargest(slowest + 1, durations)[-1]


def _places(demand: Demand, last_step: float) -> float:
    """How many more episodes the batches up to `last_step` hold."""
    return demand.room + (last_step - demand.step) * demand.batch_size
