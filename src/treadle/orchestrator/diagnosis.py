"""Tells the user when a run cannot learn, and decides when to give up."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from treadle.core.episode import Episode
from treadle.orchestrator.batch import Batch
from treadle.orchestrator.config import OrchestratorConfig
from treadle.orchestrator.metrics import Tally, by_source
from treadle.orchestrator.sources import Source
from treadle.orchestrator.totals import Totals

_HIGH_MISMATCH_KL = 0.05
_HIGH_STALE_SHARE = 0.25
_TIES_BEFORE_WARNING = 3


class Ending(NamedTuple):
    reason: str
    is_failure: bool = False


class Diagnosis:
    """A warning is given when its condition begins to hold, and not again while it lasts."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._streaks: Counter[tuple[str, str]] = Counter()
        self._have_trained: set[str] = set()
        self._have_failed: set[str] = set()
        self._at_start = [
            f"{source.supply.name}: group_size is 1, but {source.algorithm.config.type} compares the episodes of a "
            "group, so every advantage is 0 and nothing is learnt"
            for source in sources
            if source.algorithm.needs_group and source.supply.group_size == 1
        ]

    def warnings(self, batch: Batch, mismatch_kl: float) -> list[str]:
        found, self._at_start = self._at_start, []
        for name, episodes in by_source(batch).items():
            found += [f"{name}: {warning}" for warning in self._of_source(name, episodes)]
        if self._streak("", "mismatch", mismatch_kl > _HIGH_MISMATCH_KL) == 1:
            found.append(
                f"trainer and sampler differ on this batch (mismatch KL {mismatch_kl:.3g}); "
                "if that lasts, lower max_off_policy_steps or the learning rate"
            )
        return found

    def _of_source(self, name: str, episodes: list[Episode]) -> Iterator[str]:
        tally, outcomes = Tally(episodes), Counter(episode.status for episode in episodes)
        if self._streak(name, "failed", tally.errors == tally.episodes) == 1:
            yield f"all {tally.errors} episodes failed, the first with {tally.first_failure}"
        elif tally.errors and name not in self._have_failed:
            yield f"{tally.errors} of {tally.episodes} episodes failed, the first with {tally.first_failure}"
        if self._streak(name, "truncated", tally.mean("truncated") == 1) == 1:
            yield "every episode was truncated; raise max_completion_tokens or seq_len unless that is intended"
        if self._streak(name, "stale", outcomes["stale"] > _HIGH_STALE_SHARE * len(episodes)) == 1:
            yield f"{outcomes['stale']} of {len(episodes)} episodes were stale; consider a higher max_off_policy_steps"
        # Now and then a source that is learning ties a whole batch by chance.
        ties = self._streak(name, "tied", outcomes["filtered"] > 0 and not outcomes["trained"])
        if ties == (_TIES_BEFORE_WARNING if name in self._have_trained else 1):
            yield f"nothing to learn from: {_why_empty(episodes)}"
        if outcomes["trained"]:
            self._have_trained.add(name)
        if tally.errors:
            self._have_failed.add(name)

    def _streak(self, source: str, condition: str, holds: bool) -> int:
        key = source, condition
        self._streaks[key] = self._streaks[key] + 1 if holds else 0
        return self._streaks[key]


def ending(config: OrchestratorConfig, max_steps: int, totals: Totals, batch: Batch) -> Ending | None:
    """Why the step that `totals` has just counted is the last, if it is."""
    is_last = totals.step >= max_steps
    if totals.failed_steps >= config.max_failed_steps or (is_last and not totals.scored):
        failure = Tally(batch.episodes).first_failure
        detail = f"\n{failure.traceback.rstrip()}" if failure and failure.traceback else ""
        return Ending(f"every episode of the last {totals.failed_steps} steps failed. {failure}{detail}", True)
    if totals.tied_steps >= config.max_tied_steps:
        steps = f"{totals.tied_steps} steps in a row had nothing to train on (orchestrator.max_tied_steps)"
        never = "" if totals.updates else ". The model was never updated"
        return Ending(f"{steps}: {_why_empty(batch.episodes)}{never}", not totals.updates)
    return Ending("max_steps") if is_last else None


def _why_empty(episodes: list[Episode]) -> str:
    others = sorted({name for episode in episodes for name in episode.filters} - {"zero_advantage"})
    if others or not all(episode.filters for episode in episodes if episode.status == "filtered"):
        return f"no episode carried any loss after the algorithm and the filters ({', '.join(others) or 'none fired'})"
    reward = Tally(episodes).mean("reward") or 0
    return f"rewards were tied within every group (mean {reward:.3g}), so every advantage was 0"
