"""W4: the trainer alone, on prefix trees against the same branches packed flat."""

import math
import random
from collections.abc import Iterator

from harness import SideFailed, run_side
from limit import Branch, distinct_work, training_flops
from workload import GROUP_SIZE, Comparison, Run, Settings, Workload, figures, flops_per_second

TURNS = 8
PROMPT_TOKENS, REASONING_TOKENS, ANSWER_TOKENS, USER_TOKENS = 48, 8, 4, 8
UNSHARED_BRANCHES, UNSHARED_REPLY_TOKENS = 24, 16
_TOKEN_IDS = range(100, 30_000)


def rewritten_episodes(draw: random.Random) -> list[Branch]:
    """A group on one prompt. Each turn's reasoning is left out of later turns, so each turn is a branch."""
    prompt = draw.choices(_TOKEN_IDS, k=PROMPT_TOKENS)
    branches = []
    for _ in range(GROUP_SIZE):
        history = prompt
        for _ in range(TURNS):
            reply = draw.choices(_TOKEN_IDS, k=REASONING_TOKENS + ANSWER_TOKENS)
            branches.append(_branch(history, reply))
            history = history + reply[REASONING_TOKENS:] + draw.choices(_TOKEN_IDS, k=USER_TOKENS)
    return branches


def unshared_episodes(draw: random.Random) -> list[Branch]:
    return [
        _branch([first, *draw.choices(_TOKEN_IDS, k=PROMPT_TOKENS)], draw.choices(_TOKEN_IDS, k=UNSHARED_REPLY_TOKENS))
        for first in draw.sample(_TOKEN_IDS, UNSHARED_BRANCHES)
    ]


def _branch(context: list[int], reply: list[int]) -> Branch:
    return context + reply, [False] * len(context) + [True] * len(reply)


def measure(settings: Settings) -> Iterator[Run]:
    for seed in range(settings.repeats):
        draw = random.Random(seed)
        batches = {"rewritten": rewritten_episodes(draw), "unshared": unshared_episodes(draw)}
        packings = ["trees", "flat"] if settings.peers else ["trees"]
        job = {"model": settings.model, "batches": batches, "packings": packings[:: -1 if seed % 2 else 1]}
        steps = run_side("treadle_train", job)
        for name, branches in batches.items():
            norms = [step["grad_norm"] for step in steps[name].values()]
            if not math.isclose(norms[0], norms[-1], rel_tol=1e-3):
                raise SideFailed(f"the packings of the {name} batch gave gradients of different norms: {norms}")
            work = distinct_work(branches)
            counts = {
                "flops": training_flops(settings.model, work),
                "flat_over_distinct": sum(len(tokens) - 1 for tokens, _ in branches) / work.tokens,
            }
            for packing in packings:
                yield {"side": f"{name} {packing}", **steps[name][packing], **counts}


def compare(runs: list[Run]) -> list[Comparison]:
    def line(label: str, batch: str, target: float) -> Comparison:
        trees, flat = (figures(runs, f"{batch} {packing}", "seconds") for packing in ("trees", "flat"))
        rate = flops_per_second(runs, f"{batch} trees") if trees else None
        return Comparison(label, "s", trees, "flat packing", flat, target=target, flops_per_second=rate)

    sharing = max(figures(runs, "rewritten trees", "flat_over_distinct"))
    return [
        line(f"Trainer, {sharing:.2f} flat tokens to a distinct one", "rewritten", 0.85 * sharing),
        line("Trainer, nothing shared", "unshared", 1 / 1.05),
    ]


WORKLOAD = Workload(measure, compare, has_limit=True)
