"""Puts each layer's program in the place of its forward pass, once the model has given the same results both ways."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.inference.replay.recording import record
from treadle.inference.replay.replayed import ReplayedLayer, Workspace, float_tensors
from treadle.models.attention import Attend, AttentionLayer, TreeAttention
from treadle.models.layers import decoder_layers
from treadle.models.loading import LoadedModel
from treadle.models.native.build import Unavailable
from treadle.models.native.calls import agree, probes

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 7
_LONGER_PASSES = (30, 41, 150)
"""They take every width of tile, and more than one chunk."""


@torch.no_grad()
def replay_layers(policy: LoadedModel) -> None:
    """No other thread may be using `policy`'s modules, and nothing may train through them."""
    try:
        _replay_or_restore(policy)
    except Exception as error:  # Whatever it is, the layers' own code is still there.
        logger.info("%s generates without recorded layers, which is slower: %s", policy.name, error)


def _replay_or_restore(policy: LoadedModel) -> None:
    layers = decoder_layers(policy.module)
    forwards = [layer.forward for layer in layers]
    replays: list[ReplayedLayer] = []
    workspace = Workspace()

    def recording(layer: nn.Module, forward: Callable[..., Any], *args: Any, attend: Attend, **kwargs: Any) -> Tensor:
        inputs = list(float_tensors(args, kwargs))
        if any(each.shape[:-1] != (1, 1) for each in inputs):
            raise Unavailable("a layer has an input that is not one row for each token")
        recorded = record(partial(forward, *args, **kwargs), inputs, layer.parameters())
        replays.append(ReplayedLayer(forward, recorded, workspace))
        return inputs[0].clone()

    expected = _probe(policy, _PROBE_TOKENS)
    try:
        _set_forwards(layers, [partial(recording, *each) for each in zip(layers, forwards, strict=True)])
        _probe(policy, 1)
        _set_forwards(layers, replays)
        if not agree(_probe(policy, _PROBE_TOKENS), expected):
            raise Unavailable("the recording gives other results on a probe")
        if not all(map(_repeats_itself, {replay.source: replay for replay in replays}.values())):
            raise Unavailable("the recording gives other results in a longer pass")
    except BaseException:
        _set_forwards(layers, forwards)
        raise


def _set_forwards(layers: nn.ModuleList, forwards: Sequence[Callable[..., Any]]) -> None:
    for layer, forward in zip(layers, forwards, strict=True):
        layer.forward = forward


def _repeats_itself(replay: ReplayedLayer) -> bool:
    """Longer passes run other code than the probe's, but a whole model would take seconds over them."""
    inputs = probes(*((1, _PROBE_TOKENS, size) for size in replay.input_sizes))
    expected = replay(*inputs, attend=_attend_alone)
    orders = (torch.arange(count) % _PROBE_TOKENS for count in _LONGER_PASSES)
    return all(agree(replay(*(x[:, at] for x in inputs), attend=_attend_alone), expected[:, at]) for at in orders)


def _attend_alone(_: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Depends on all of a token's own states, and on no other token's."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    return (value + (query * key).mean(-1, keepdim=True)).transpose(1, 2)


def _probe(policy: LoadedModel, length: int) -> Tensor:
    tokens = torch.randint(policy.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    return policy.hidden_states(tokens, torch.arange(length), TreeAttention.of_sequence(length, policy.device))
