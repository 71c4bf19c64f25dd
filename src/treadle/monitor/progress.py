"""A training run's progress on stderr, read from its directory: a line for each step, and a bar on a terminal."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from treadle.monitor.directory import RunDirectory
from treadle.monitor.records import Row, RowFollower
from treadle.monitor.text import duration, one_line, printable


class Progress:
    def __init__(self, run: RunDirectory, max_steps: int) -> None:
        self._run = run
        self._max_steps = max_steps
        self._rows = RowFollower(run.metrics, run.metrics.stat().st_size if run.metrics.exists() else 0)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Bar(*columns, console=self._console, transient=True, refresh_per_second=1)
        self._task = self._bar.add_task("starting", total=max_steps)

    def __enter__(self) -> Self:
        self._say(f"Run directory: {self._run.path}")
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        if error_type in (KeyboardInterrupt, SystemExit):
            self._say(f"Stopped. Continue with: treadle rl --resume {self._run.path}")

    def update(self) -> None:
        for row in self._rows.new_rows():
            if "time/step" in row:
                self._say(self._step_line(row))
                self._bar.update(self._task, completed=row["step"], description="training")
            for key, value in row.items():
                if key.startswith("eval/") and key.endswith("/reward") and "/agent/" not in key:
                    name = key.removeprefix("eval/").removesuffix("/reward")
                    self._say(f"eval at step {row['step']}: {name} reward {_number(value)}", "bold")
            for warning in row.get("warnings", ()):
                self._say(f"warning: {warning}", "bold yellow")

    def show_outcome(self, summary: Row) -> None:
        if examples := summary.get("examples"):
            table = Table("Held-out prompt", "Before", "After")
            for example in examples:
                table.add_row(*(Text(one_line(example[key], 120)) for key in ("prompt", "before", "after")))
            self._console.print(table)
        self._say(f"Done. Weights: {self._run.weights_at(summary['step'])}")

    def _step_line(self, row: Row) -> str:
        width = len(str(self._max_steps))
        return (
            f"step {row['step']:>{width}}/{self._max_steps}  reward {_number(row.get('reward/mean'))}  "
            f"entropy {_number(row.get('trainer/entropy'))}  "
            f"computed {row['tokens/computed']:,.0f} of {row['tokens/total']:,.0f} tokens  {duration(row['time/step'])}"
        )

    def _say(self, line: str, style: str | None = None) -> None:
        self._console.print(printable(line), style=style, soft_wrap=True)


def _number(value: float | None) -> str:
    return "    -" if value is None else f"{value:.3f}"
