"""How far a run has come. It is part of each checkpoint, so the summary of a resumed run covers all of it."""

from typing import Any

import msgspec

from treadle.orchestrator.batch import Batch


class Ending(msgspec.Struct):
    reason: str
    is_failure: bool = False


class Totals(msgspec.Struct, kw_only=True):
    step: int = 0
    updates: int = 0
    tied_steps: int = 0
    """The latest steps in a row that had nothing to train on."""
    failed_steps: int = 0
    """The latest steps in a row in which no episode was scored."""
    episodes: int = 0
    scored: int = 0
    reward_sum: float = 0
    seconds: float = 0
    episode_tokens: float
    """The mean length of the latest episodes, which says how many a batch by tokens will need."""
    ending: Ending | None = None
    """Why `step` was the last, if it was."""

    def count(self, batch: Batch, *, updated: bool, seconds: float) -> None:
        rewards = [reward for episode in batch.episodes if (reward := episode.reward) is not None]
        self.step = batch.step
        self.updates += updated
        self.tied_steps = 0 if batch.branches else self.tied_steps + 1
        self.failed_steps = 0 if rewards else self.failed_steps + 1
        self.episodes += len(batch.episodes)
        self.scored += len(rewards)
        self.reward_sum += sum(rewards)
        self.seconds += seconds
        self.episode_tokens = batch.episode_tokens

    def summary(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "updates": self.updates,
            "episodes": self.episodes,
            "errors": self.episodes - self.scored,
            "reward": self.reward_sum / self.scored if self.scored else None,
            "train_seconds": self.seconds,
        }
