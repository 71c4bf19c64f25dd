"""What the Slurm and Kubernetes tests ask of a run that was interrupted on its way."""

from collections import Counter

import treadle as td


def last_checkpoint(folder):
    return max((int(path.name.removeprefix("step_")) for path in folder.glob("checkpoints/step_*")), default=0)


def assert_whole(folder, steps):
    """It reached its final weights, and its history has each step and each episode once."""
    run = td.load_run(folder)
    assert (run.summary["status"], run.summary["errors"]) == ("done", 0)
    assert run.summary["updates"] > 0
    assert list((folder / "weights" / f"step_{steps}").glob("*.safetensors"))
    assert [row["step"] for row in run.metrics if "time/step" in row] == list(range(1, steps + 1))
    used = Counter((e.env, e.epoch, e.task_idx, e.slot) for e in run.episodes if e.split == "train")
    assert set(used.values()) == {1}
