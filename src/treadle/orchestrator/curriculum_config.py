"""The `curriculum` block."""

from typing import Self

from pydantic import Field, model_validator

from treadle.core.config import Config


class CurriculumConfig(Config):
    easy_threshold: float | None = 0.95
    """A task is too easy when the mean reward of its latest group is at least this."""
    hard_threshold: float | None = 0.05
    """A task is too hard when the mean reward of its latest group is at most this."""
    revisit_probability: float = Field(0.1, ge=0.001, le=1)
    """The chance, in each epoch, that such a task is played and judged again."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        easy, hard = self.easy_threshold, self.hard_threshold
        if easy is not None and hard is not None and hard >= easy:
            raise ValueError(f"hard_threshold ({hard:g}) must be below easy_threshold ({easy:g})")
        return self
