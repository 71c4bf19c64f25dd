"""The groups that are started and not yet in a batch, with running counts, so that no group costs a pass over all."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from treadle.orchestrator.ledger import Ticket


@dataclass
class Flight:
    ticket: Ticket
    last_fresh_step: float
    started: float
    is_finished: bool = False
    is_overtaken: bool = False
    """It is still running, and a younger group has been taken."""


class Flights:
    """Oldest first. Tickets must be added in the order of their numbers."""

    def __init__(self) -> None:
        self._by_number: dict[int, Flight] = {}
        self._finished: list[int] = []  # A heap.
        self._after_newest_taken: deque[Flight] = deque()
        # Episodes by their last fresh step.
        self._episodes: Counter[float] = Counter()
        self._overtaken: Counter[float] = Counter()

    def __iter__(self) -> Iterator[Flight]:
        return iter(self._by_number.values())

    def __len__(self) -> int:
        return len(self._by_number)

    @property
    def oldest_finished(self) -> Flight | None:
        return self._by_number[self._finished[0]] if self._finished else None

    @property
    def last_fresh_steps(self) -> list[float]:
        return list(self._episodes)

    def add(self, flight: Flight) -> None:
        self._by_number[flight.ticket.number] = flight
        self._after_newest_taken.append(flight)
        _count(self._episodes, flight, +1)

    def finish(self, ticket: Ticket) -> Flight:
        flight = self._by_number[ticket.number]
        if flight.is_overtaken:
            _count(self._overtaken, flight, -1)
        flight.is_finished, flight.is_overtaken = True, False
        heapq.heappush(self._finished, ticket.number)
        return flight

    def take_oldest_finished(self) -> Ticket:
        taken = self._by_number.pop(heapq.heappop(self._finished))
        _count(self._episodes, taken, -1)
        while self._after_newest_taken and self._after_newest_taken[0].ticket.number <= taken.ticket.number:
            if (passed := self._after_newest_taken.popleft()) is not taken:
                passed.is_overtaken = True
                _count(self._overtaken, passed, +1)
        return taken.ticket

    def episodes(self, first: float = -math.inf, last: float = math.inf) -> int:
        """Those whose last fresh step is from `first` to `last`."""
        return sum(count for step, count in self._episodes.items() if first <= step <= last)

    def episodes_on_time(self, step: int, spare_groups: int) -> int:
        """Those that are fresh at `step` and not overtaken, less the youngest `spare_groups` of such groups."""
        youngest_first = reversed(self._by_number.values())
        on_time = (flight for flight in youngest_first if flight.last_fresh_step >= step and not flight.is_overtaken)
        spare = sum(flight.ticket.size for flight in islice(on_time, spare_groups))
        return self.episodes(step) - sum(count for last, count in self._overtaken.items() if last >= step) - spare


def _count(episodes: Counter[float], flight: Flight, sign: int) -> None:
    episodes[flight.last_fresh_step] += sign * flight.ticket.size
    if not episodes[flight.last_fresh_step]:
        del episodes[flight.last_fresh_step]
