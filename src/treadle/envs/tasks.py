"""A taskset's tasks by index, whichever way it defines them."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle.core.errors import UsageError
from treadle.core.seeds import derive_seed
from treadle.core.task import Task, task_hash
from treadle.envs.prompts import with_system_prompt
from treadle.envs.taskset import Taskset

ENDLESS_ADVICE = "An endless taskset defines task(self, idx) instead of load()."


class TaskSource:
    count: int | None
    _build: Callable[[int], Any]

    def __init__(self, taskset: Taskset, max_loaded: int) -> None:
        self._name = name = type(taskset).__name__
        self._config = getattr(taskset, "config", None)
        is_finite, is_endless = type(taskset).load is not Taskset.load, type(taskset).task is not Taskset.task
        if taskset.is_endless is not None:
            is_finite, is_endless = not taskset.is_endless, taskset.is_endless
        if is_finite == is_endless:
            raise UsageError(f"{name} must define exactly one of load(self) and, if it is endless, task(self, idx)")
        if is_endless:
            self.count, self._build = None, taskset.task
            return
        tasks = self._load(taskset, max_loaded)
        self.count, self._build = len(tasks), tasks.__getitem__
        if not self.count:
            raise UsageError(f"{name}.load() gave no tasks")

    def __getitem__(self, idx: int) -> Task:
        """A copy, so that whatever one episode does to its task, the next sees the same one."""
        if idx < 0 or (self.count is not None and idx >= self.count):
            raise IndexError(f"{self._name} has no task {idx}")
        task = self._build(idx)
        if not isinstance(task, Task):
            raise UsageError(f"{self._name} gave a {type(task).__name__} as task {idx}; it must be a treadle.Task")
        task = task.model_copy(update={"idx": idx}, deep=True)
        override = getattr(self._config, "system_prompt_override", None)
        return task if override is None else with_system_prompt(task, override)

    def fingerprint(self) -> str:
        last = 2 if self.count is None else self.count - 1
        return f"{derive_seed(str(self.count), *map(self._hash_of, sorted({0, last // 2, last}))):016x}"

    def _hash_of(self, idx: int) -> str:
        try:
            return task_hash(self[idx])
        except UsageError:
            raise
        except Exception:
            return "broken"  # That task's episodes will fail and say why.

    def _load(self, taskset: Taskset, max_loaded: int) -> Any:
        loaded: Any = taskset.load()
        if hasattr(loaded, "__len__") and hasattr(loaded, "__getitem__") and not isinstance(loaded, Mapping):
            return loaded
        if not isinstance(loaded, Iterable):
            raise UsageError(f"{self._name}.load() must be a plain (not async) method that yields or returns tasks")
        tasks = list(itertools.islice(loaded, max_loaded + 1))
        if len(tasks) > max_loaded:
            raise UsageError(
                f"{self._name}.load() seems never to end: it went past {max_loaded:,} tasks. {ENDLESS_ADVICE} "
                "If it does end, return a sequence, or raise --env.max-loaded-tasks."
            )
        return tasks
