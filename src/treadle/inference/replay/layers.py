"""Puts each layer's program in the place of its forward pass, once the model has given the same results both ways."""

import logging
from collections.abc import Callable, Iterator
from ctypes import c_int64, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.inference.replay.program import Segment, plan
from treadle.inference.replay.recording import Attention, Recording, View, record
from treadle.inference.replay.source import write_source
from treadle.models.attention import Attend, TreeAttention
from treadle.models.layers import decoder_layers
from treadle.models.loading import LoadedModel
from treadle.models.native.build import Unavailable, build
from treadle.models.native.calls import address, agree, call

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 7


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
    replays: list[Callable[..., Any]] = []

    def recording(layer: nn.Module, forward: Callable[..., Any], *args: Any, attend: Attend, **kwargs: Any) -> Tensor:
        inputs = list(_float_tensors(args, kwargs))
        if any(each.shape[:-1] != (1, 1) for each in inputs):
            raise Unavailable("a layer has an input that is not one row for each token")
        replays.append(_Replay(forward, record(partial(forward, *args, **kwargs), inputs, layer.parameters())))
        return inputs[0].clone()

    expected = _probe(policy, _PROBE_TOKENS)
    try:
        _set_forwards(layers, [partial(recording, *each) for each in zip(layers, forwards, strict=True)])
        _probe(policy, 1)
        _set_forwards(layers, replays)
        if not agree(_probe(policy, _PROBE_TOKENS), expected):
            raise Unavailable("the recording gives other results on a probe")
    except BaseException:
        _set_forwards(layers, forwards)
        raise


def _set_forwards(layers: nn.ModuleList, forwards: list[Callable[..., Any]]) -> None:
    for layer, forward in zip(layers, forwards, strict=True):
        layer.forward = forward


def _probe(policy: LoadedModel, length: int) -> Tensor:
    tokens = torch.randint(policy.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    return policy.hidden_states(tokens, torch.arange(length), TreeAttention.of_sequence(length, policy.device))


def _float_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for argument in (*args, *kwargs.values()):
        for each in argument if isinstance(argument, tuple) else (argument,):
            if isinstance(each, Tensor) and each.is_floating_point():
                yield each


@cache
def _compiled(source: str) -> Callable[..., int]:
    return build("layer", [c_void_p, c_int64, c_int64, c_int64], source=source)


class _Replay:
    def __init__(self, forward: Callable[..., Tensor], recording: Recording) -> None:
        self._forward = forward
        self._inputs, self._out = recording.inputs, recording.out
        self._program = plan(recording)
        source, self._buffers = write_source(self._program)
        self._segments = _compiled(source)
        given = {*self._inputs, *(step.out for step in self._program if isinstance(step, Attention))}
        self._written = [buffer for buffer in self._buffers if buffer.weight is None and buffer not in given]
        self._weights = {buffer: buffer.weight for buffer in self._buffers if buffer.weight is not None}

    def __call__(self, *args: Any, attend: Attend, **kwargs: Any) -> Tensor:
        inputs = list(_float_tensors(args, kwargs))
        tokens = inputs[0].shape[1]
        if [each.shape for each in inputs] != [(1, tokens, buffer.size) for buffer in self._inputs]:
            return self._forward(*args, attend=attend, **kwargs)
        held = {buffer: each[0].contiguous() for buffer, each in zip(self._inputs, inputs, strict=True)}
        held |= self._weights | {buffer: torch.empty(tokens, buffer.size) for buffer in self._written}
        addresses = (c_void_p * len(self._buffers))(*[address(held[b]) if b in held else None for b in self._buffers])
        for index, step in enumerate(self._program):
            if isinstance(step, Segment):
                call(self._segments, addresses, index, tokens)
            else:
                out = attend(step.layer, *[_of_all_tokens(view, held[view.buffer]) for view in step.states])
                held[step.out] = out.contiguous().view(tokens, step.out.size)
                addresses[self._buffers.index(step.out)] = address(held[step.out])
        return held[self._out][None]


def _of_all_tokens(view: View, rows: Tensor) -> Tensor:
    """From one token's [1, heads, 1, width] to [1, heads, tokens, width]."""
    (_, heads, _, width), (_, head_stride, _, stride) = view.shape, view.strides
    strides = (0, head_stride, view.buffer.size, stride)
    return rows.as_strided((1, heads, rows.shape[0], width), strides, rows.storage_offset() + view.offset)
