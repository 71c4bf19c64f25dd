"""W1 to W3: RL on SmolLM2-135M-Instruct in fp32, Treadle against TRL's GRPOTrainer, taking turns.

    python benchmarks/training.py w1 [--repeats 3] [--steps N] [--out result.json]

Both sides get the same tasks, batch, sampling, optimizer and clipping. Time is the sum over steps of generating,
scoring, training and weight sync, without start-up or saving. The losses differ slightly: TRL's clips the ratio and
divides advantages by their standard deviation, and Treadle's is its default.
"""

import argparse
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

from harness import BENCHMARKS, PEERS, peer_python, run_watched, spread

import treadle as td
from treadle.core.config_files import dump_toml
from treadle.core.processes import treadle_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    taskset: str
    reward: str
    episodes: int
    new_tokens: int
    lr: float
    steps: int


WORKLOADS = {
    "w1": Workload("reverse-words", "similarity", 32, 12, 2e-5, 40),
    "w2": Workload(f"{BENCHMARKS / 'workloads.py'}:LongPrompts", "text_hash", 16, 16, 1e-6, 3),
    "w3": Workload(f"{BENCHMARKS / 'workloads.py'}:Stories", "text_hash", 32, 64, 1e-6, 3),
}


@dataclass
class Result:
    step_seconds: list[float]
    rewards: list[float]
    peak_gb: float


def run_treadle(work: Workload, steps: int, seed: int, scratch: Path) -> Result:
    """Also writes the tasks that it used, in order, for the peer."""
    train = {"sampling": {"max_tokens": work.new_tokens}, "source": [{"env": {"taskset": {"id": work.taskset}}}]}
    config = {
        "max_steps": steps,
        "seq_len": 512,
        "seed": seed,
        "model": {"name": MODEL},
        "orchestrator": {
            "batch_size": work.episodes,
            "max_off_policy_steps": 0,
            "max_tied_steps": steps,
            "train": train,
        },
        "trainer": {"optim": {"lr": work.lr}},
    }
    (scratch / "run.toml").write_text(dump_toml(config))
    command = treadle_command("rl", "@", str(scratch / "run.toml"), "-o", str(scratch / "run"))
    peak_gb = run_watched(command, scratch / "treadle.log")
    run = td.load_run(scratch / "run")
    tasks = [episode.traces[0].task for episode in run.episodes if episode.slot == 0]
    lines = (json.dumps({"prompt": task.prompt, "answer": task.answer or ""}) + "\n" for task in tasks)
    (scratch / "tasks.jsonl").write_text("".join(lines))
    return Result([row["time/step"] for row in run.metrics], [row["reward/mean"] for row in run.metrics], peak_gb)


def run_trl(work: Workload, steps: int, seed: int, scratch: Path, micro_batch: int) -> Result:
    flags = {
        "tasks": scratch / "tasks.jsonl",
        "out": scratch / "trl.json",
        "steps": steps,
        "seed": seed,
        "reward": work.reward,
        "episodes": work.episodes,
        "new-tokens": work.new_tokens,
        "lr": work.lr,
        "micro-batch": micro_batch,
    }
    command = [str(peer_python("trl")), str(PEERS / "trl_grpo.py"), *(f"--{k}={v}" for k, v in flags.items())]
    peak_gb = run_watched(command, scratch / "trl.log")
    result = json.loads((scratch / "trl.json").read_text())
    return Result(result["step_seconds"], result["rewards"], peak_gb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=1, help="each with its own seed")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="episodes in one of TRL's backward passes")
    parser.add_argument("--out", type=Path, help="a JSON file for every measurement")
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    steps = options.steps or work.steps
    results: dict[str, list[Result]] = {"treadle": [], "trl": []}
    for seed in range(options.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            results["treadle"].append(run_treadle(work, steps, seed, Path(scratch)))
            results["trl"].append(run_trl(work, steps, seed, Path(scratch), options.trl_micro_batch))
    seconds = {side: [sum(run.step_seconds) for run in runs] for side, runs in results.items()}
    for side, runs in results.items():
        reward = fmean(fmean(run.rewards[-5:]) for run in runs)
        memory = spread([run.peak_gb for run in runs], "GB")
        print(f"{side:<8} {steps} steps in {spread(seconds[side], 's')}, {memory}, final reward {reward:.3f}")
    print(f"{median(seconds['trl']) / median(seconds['treadle']):.1f} times as fast")
    if options.out:
        options.out.write_text(json.dumps({side: list(map(asdict, runs)) for side, runs in results.items()}) + "\n")


if __name__ == "__main__":
    main()
