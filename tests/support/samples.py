"""Training samples for tests."""

import numpy as np

from treadle.core.node import STREAMS
from treadle.core.samples import Sample


def make_sample(token_ids, **streams) -> Sample:
    """Each stream is one value for each token, or a single value for all of them."""
    defaults = {"logprobs": 0, "temperatures": 1, **dict.fromkeys(STREAMS, 0)}
    arrays = {name: np.full(len(token_ids), values, np.float32) for name, values in {**defaults, **streams}.items()}
    return Sample(token_ids=np.array(token_ids, np.int32), nodes=[], **arrays)


def reply_sample(prompt, reply, advantage=1.0, **streams) -> Sample:
    weights = [0] * len(prompt) + [1] * len(reply)
    return make_sample([*prompt, *reply], **{"rl_weights": weights, "advantages": advantage, "logprobs": -6, **streams})


def random_forest(rng, branches, max_added=12, vocab=3) -> list[Sample]:
    """Each branch continues a random prefix of an earlier one, and has all three losses in random places."""
    sequences = [[]]
    for _ in range(branches):
        parent = sequences[rng.integers(len(sequences))]
        tokens = parent[: rng.integers(len(parent) + 1)] + rng.integers(vocab, size=rng.integers(max_added)).tolist()
        sequences.append(tokens or [0])
    return [_with_random_losses(rng, tokens) for tokens in sequences[1:]]


def _with_random_losses(rng, tokens):
    size = len(tokens)

    def weights():
        return (rng.random(size) < 0.3) * (np.arange(size) > 0) * rng.uniform(0.5, 2, size)

    return make_sample(
        tokens,
        logprobs=rng.uniform(-7, -5, size),
        temperatures=rng.choice([0.7, 1, 1.5], size),
        advantages=rng.normal(size=size),
        rl_weights=weights(),
        ce_weights=weights(),
        ref_kl_weights=weights(),
        ref_logprobs=rng.uniform(-7, -5, size),
    )
