"""Training samples: a trace's branches as flat token sequences."""

from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np

from treadle.core.codec import Bools, Floats, Ints
from treadle.core.images import Images, images_at
from treadle.core.node import STREAMS, Node, image_spans
from treadle.core.trace import Trace


class Sample(msgspec.Struct, kw_only=True, eq=False):
    """One branch. Entry i of each array is about token i, which is predicted from the tokens before it."""

    token_ids: Ints
    logprobs: Floats
    temperatures: Floats
    """What each token was sampled at, and 1 where it was not sampled. `ce` and `ref_logprobs` always use 1."""
    advantages: Floats
    rl_weights: Floats
    ce_weights: Floats
    ref_kl_weights: Floats
    ref_logprobs: Floats
    nodes: list[int]
    """The trace's nodes that the tokens came from, in order."""
    images: Images | None = None

    @property
    def carries_loss(self) -> Bools:
        carries: Bools = (self.rl_weights != 0) | (self.ce_weights != 0) | (self.ref_kl_weights != 0)
        return carries


class TokenCounts(msgspec.Struct, frozen=True):
    """How many tokens of a whole batch carry each loss: the losses' denominators."""

    rl: int = 0
    ce: int = 0
    ref_kl: int = 0

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> Self:
        counts = np.zeros(3, np.int64)
        for sample in samples:
            counts += [np.count_nonzero(w) for w in (sample.rl_weights, sample.ce_weights, sample.ref_kl_weights)]
        return cls(*counts.tolist())


def to_samples(trace: Trace) -> list[Sample]:
    """One sample for each branch. A node that several branches hold carries loss only in the first."""
    for node in trace.nodes:
        _check_trainable(node)
    # A trace that forks on every turn has as many branches as turns, so each node's arrays are made only once.
    token_ids = [np.zeros(0, np.int32) if node.token_ids is None else node.token_ids for node in trace.nodes]
    logprobs = [np.zeros(0, np.float32) if node.logprobs is None else node.logprobs for node in trace.nodes]
    temperatures = [_temperatures(node) for node in trace.nodes]
    has_images = any(node.images for node in trace.nodes)
    samples = []
    claimed: set[int] = set()
    for leaf in trace.leaves:
        path = trace.path_to(leaf)
        ids = np.concatenate([token_ids[index] for index in path], dtype=np.int32)
        if not len(ids):
            continue
        streams = _streams([trace.nodes[index] for index in path if index not in claimed], len(ids))
        claimed.update(path)
        nodes = [trace.nodes[index] for index in path]
        spans = image_spans(nodes) if has_images else []
        for span in spans:  # An image is given, and its placeholders are nothing to predict.
            streams["ce_weights"][span.start : span.end] = 0
        samples.append(
            Sample(
                token_ids=ids,
                logprobs=np.concatenate([logprobs[index] for index in path], dtype=np.float32),
                temperatures=np.concatenate([temperatures[index] for index in path]),
                nodes=path,
                images=images_at(spans, (node.message for node in nodes)),
                **streams,
            )
        )
    return samples


def _check_trainable(node: Node) -> None:
    node.check_lengths()
    if node.is_reply and node.mask is None:
        raise ValueError("a reply has no recorded tokens, so it cannot be trained on")
    if node.ref_kl_weights is not None and node.ref_logprobs is None:
        raise ValueError("a node has ref_kl_weights but no ref_logprobs")
    for name in STREAMS:
        values = getattr(node, name)
        if values is None:
            continue
        if not np.isfinite(values).all():
            raise ValueError(f"a node's {name} are not all finite")
        if name in ("rl_weights", "ref_kl_weights") and node.mask is not None and np.asarray(values)[~node.mask].any():
            raise ValueError(f"a node has {name} on tokens that were not sampled, and so have no sampling logprob")


def _streams(last_nodes: list[Node], length: int) -> dict[str, Floats]:
    """Those of a branch of `length` tokens, with 0 before its `last_nodes`."""
    streams = {name: np.zeros(length, np.float32) for name in STREAMS}
    for node in reversed(last_nodes):
        for name, stream in streams.items():
            if (values := getattr(node, name)) is not None:
                stream[length - node.num_tokens : length] = values
        length -= node.num_tokens
    return streams


def _temperatures(node: Node) -> Floats:
    temperatures = np.ones(node.num_tokens, np.float32)
    if node.mask is not None and node.temperature is not None:
        temperatures[node.mask] = node.temperature
    return temperatures
