"""`treadle rl` and `treadle.train`."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.arguments import Invocation, parse_command
from treadle.cli.run_config import resolve_run_config
from treadle.core.config import Table, to_table
from treadle.core.config_files import dump_toml, merge, read_toml
from treadle.core.errors import UsageError, require_extra
from treadle.core.plugins import refuse_during_import
from treadle.launch.config import RunConfig

if TYPE_CHECKING:
    from treadle.monitor.run import Run

PathLike = str | os.PathLike[str]


def main(argv: list[str]) -> None:
    about = "Train a model by reinforcement learning. --resume-step N resumes from an earlier checkpoint."
    invocation = parse_command(argv, RunConfig, prog="treadle rl", about=about, short={"-v": "verbose"})
    config = resolve_run_config(invocation.table)
    if invocation.dry_run:
        _dry_run(config, invocation)
    else:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        _launch(config, invocation)


def train(
    config: PathLike | Table | None = None,
    *,
    output_dir: PathLike | None = None,
    resume: PathLike | None = None,
    resume_step: int | None = None,
) -> "Run":
    """Trains as `treadle rl` does, from a TOML file or a dict of the same shape, and returns the finished run.

    With `resume`, `config` holds only what changes. Raises `UsageError` or `RunError`.
    """
    from treadle.monitor.directory import RunDirectory

    refuse_during_import("treadle.train")
    invocation = Invocation(
        table=config if isinstance(config, dict) else read_toml(Path(config)) if config else {},
        output=Path(output_dir) if output_dir else None,
        resume=Path(resume) if resume else None,
        resume_step=resume_step,
    )
    invocation.check_launch_flags()
    stored = read_toml(RunDirectory.open(invocation.resume).config) if invocation.resume else {}
    return _launch(resolve_run_config(merge(stored, invocation.table)), invocation)


def _dry_run(config: RunConfig, invocation: Invocation) -> None:
    if invocation.output and not invocation.resume:
        from treadle.launch.plan import Ports, make_plan, write_plan
        from treadle.monitor.directory import RunDirectory

        run = RunDirectory.create(invocation.output.expanduser().absolute(), "")
        run.write_config(to_table(config))
        write_plan(make_plan(config, run, Ports.preferred(config)), run)
    print(dump_toml(to_table(config)), end="")


def _launch(config: RunConfig, invocation: Invocation) -> "Run":
    from treadle.launch.local import run_locally
    from treadle.launch.plan import make_plan, write_plan
    from treadle.launch.ports import reserve_ports
    from treadle.monitor.directory import RunDirectory
    from treadle.monitor.progress import Progress
    from treadle.monitor.run import load_run
    from treadle.orchestrator.checkpoints import find_checkpoint, read_manifest, rewind

    for module in ("torch", "transformers"):
        require_extra("train", module, "Training")
    with reserve_ports(config) as ports:
        label = config.orchestrator.train.source[0].resolved_name
        shown = (
            RunDirectory.open(invocation.resume) if invocation.resume else RunDirectory.create(invocation.output, label)
        )
        run = RunDirectory(shown.path.absolute())
        with run.lock():
            checkpoint = None
            if invocation.resume:
                checkpoint = find_checkpoint(run, invocation.resume_step)
                _check_resumable(config, read_toml(run.config), read_manifest(checkpoint).step)
                rewind(run, checkpoint)
            run.write_config(to_table(config))
            plan = make_plan(config, run, ports, checkpoint)
            write_plan(plan, run)
            with Progress(shown, config.max_steps) as progress:
                run_locally(plan, run, config.deployment.stop_timeout, progress.update)
            finished = load_run(run.path)
            progress.show_outcome(finished.summary)
            return finished


def _check_resumable(config: RunConfig, stored: Table, step: int) -> None:
    if config.max_steps < step:
        raise UsageError(f"--max-steps is {config.max_steps}, but the checkpoint is of step {step}; see --resume-step")
    if step and config.model.name != (trained := stored.get("model", {}).get("name")):
        raise UsageError(f"--model.name: this run trains {trained}; start a new run for another model")
