"""W7: steps per second when one episode in twenty is slow, asynchronous against strictly on-policy."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from treadle_rl import own_taskset, trained
from workload import GROUP_SIZE, MODEL, Comparison, Run, Settings, Workload, figures

MAX_OFF_POLICY_STEPS = {"asynchronous": 8, "on-policy": 0}


def save_tiny_model(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(settings: Settings) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as model:
        save_tiny_model(Path(model))
        for seed in range(settings.repeats):
            for side in MAX_OFF_POLICY_STEPS if settings.peers else ["asynchronous"]:
                yield _run(side, model, settings.steps, seed)


def _run(side: str, model: str, steps: int, seed: int) -> Run:
    source = {"name": "waits", "env": {"taskset": {"id": own_taskset("UnevenWaits"), "seed": seed}}}
    orchestrator = {
        "batch_size": 32,
        "group_size": GROUP_SIZE,
        "max_off_policy_steps": MAX_OFF_POLICY_STEPS[side],
        "train": {"sampling": {"max_tokens": 8}, "source": [source]},
    }
    config = {"max_steps": steps, "seed": seed, "model": {"name": model, "device": "cpu"}, "orchestrator": orchestrator}
    with trained(config) as (run, _):
        seconds, ledger = sum(row["time/step"] for row in run.metrics), run.summary["ledger"]
    stale_percent = 100 * ledger["stale"] / (ledger["dispatched"] - ledger["in_flight"])
    return {"side": side, "steps_per_second": steps / seconds, "stale_percent": stale_percent, "ledger": ledger}


def compare(runs: list[Run]) -> list[Comparison]:
    ours, theirs = (figures(runs, side, "steps_per_second") for side in MAX_OFF_POLICY_STEPS)
    return [
        Comparison("Uneven latency", "steps/s", ours, "on-policy", theirs, higher_is_better=True, target=2),
        Comparison("Stale episodes", "%", figures(runs, "asynchronous", "stale_percent"), below=5),
    ]


WORKLOAD = Workload(measure, compare, repeats=2, steps=40)
