"""Tasks from a file or a dataset, one to a row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from treadle.core.errors import UsageError
from treadle.core.task import Task
from treadle.core.trace import Trace
from treadle.envs.config import TasksetConfig
from treadle.envs.hooks import reward
from treadle.envs.judges import Judge
from treadle.envs.taskset import Taskset
from treadle.tasksets import scorers
from treadle.tasksets.tables.rows import Row, read_dataset, read_file
from treadle.tasksets.tables.tasks import column_names, rows_to_tasks


class TableConfig(TasksetConfig):
    path: str | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file."""
    encoding: str = "utf-8"
    """The file's text encoding, if it has no byte-order mark."""
    dataset: str | None = None
    """A Hugging Face dataset, instead of a file."""
    subset: str | None = None
    """The dataset's configuration."""
    split: str = "train"
    """The dataset's split."""
    prompt_column: str | None = None
    """Unset, it is guessed from names such as prompt, question and problem."""
    answer_column: str | None = None
    """Unset, it is guessed from names such as answer, target and solution."""
    system_prompt: str | None = None
    """Put before every prompt."""
    scorer: Literal["exact", "numeric", "math-verify", "regex", "judge"] = "exact"
    """How a reply is compared with the answer."""
    tolerance: float = Field(1e-6, ge=0)
    """For numeric: how far the reply's last number may be from the answer."""
    pattern: str | None = None
    """For regex: finds the answer in the reply. Unset, each row's answer is a pattern that the reply must contain."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("needs either path (a file) or dataset (a Hugging Face dataset)")
        if self.pattern is not None:
            scorers.compile_pattern(self.pattern)
            if self.scorer != "regex":
                raise ValueError('pattern is only used by scorer = "regex"')
        return self


class TableTaskset(Taskset):
    Config = TableConfig

    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        # Only the reward in use stays a hook, so that a judge is required only by the scorer that asks for one.
        setattr(self, "correct" if config.scorer == "judge" else "judged", None)
        self._scorer = _make_scorer(config)

    def load(self) -> list[Task]:
        config = self.config
        columns = config.prompt_column, config.answer_column
        tasks = []
        for where, task in rows_to_tasks(self.rows(), *columns, needs_answer=config.scorer != "judge"):
            task.system_prompt = config.system_prompt
            try:
                self.adapt(task)
                self._expected(task)
            except ValueError as error:
                raise UsageError(f"{where}: {error}") from None
            tasks.append(task)
        if not tasks:
            raise UsageError(f"{config.path or config.dataset} has no rows")
        return tasks

    def rows(self) -> Iterator[Row]:
        config = self.config
        if config.path is None:
            return read_dataset(config.dataset, config.subset, config.split)
        prompts = column_names("prompt", config.prompt_column)
        answers = [] if config.scorer == "judge" else column_names("answer", config.answer_column)
        return read_file(Path(config.path).expanduser(), prompts, config.encoding, answers)

    def adapt(self, task: Task) -> None:
        """Lets a subclass change each task as it is read. A ValueError is reported with the task's row."""

    @reward
    def correct(self, task: Task, trace: Trace) -> float:
        return float(any(self._scorer.matches(answer, trace.last_reply) for answer in self._expected(task)))

    @reward
    async def judged(self, task: Task, trace: Trace, judge: Judge) -> float:
        return await judge.score(task, trace)

    def _expected(self, task: Task) -> list[Any]:
        answers = task.answer if isinstance(task.answer, list) else [task.answer]
        return [self._scorer.read_answer(answer) for answer in answers if answer is not None]


def _make_scorer(config: TableConfig) -> scorers.Scorer:
    match config.scorer:
        case "numeric":
            return scorers.numeric(config.tolerance)
        case "regex":
            return scorers.regex(config.pattern)
        case "math-verify":
            return scorers.math_verify()
        case _:
            return scorers.exact()
