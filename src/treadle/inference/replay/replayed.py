"""Runs a layer's program on the tokens of a pass."""

from collections.abc import Callable, Iterator
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.inference.replay.program import Segment, buffers_of, plan, stored
from treadle.inference.replay.recording import Attention, Recording
from treadle.inference.replay.source import write_source
from treadle.models.attention import Attend
from treadle.models.native.build import Unavailable, build
from treadle.models.native.calls import address, call


class _Layout(NamedTuple):
    """Of what a layer keeps between its segments."""

    sizes: tuple[int, ...]
    states: tuple[tuple[int, int, tuple[int, ...], tuple[int, ...]], ...]
    """The `View` of each query, key and value, with its buffer as a place in `sizes`."""


class _Room(NamedTuple):
    rows: list[Tensor]
    """Held only so that their `addresses` stay valid."""
    addresses: list[int]
    states: list[Tensor]


class Workspace:
    """Memory that a model's layers use in turn. Making tensors for each would take longer than their attention."""

    def __init__(self) -> None:
        self._tokens = 0
        self._made: dict[_Layout, _Room] = {}

    def room(self, layout: _Layout, tokens: int) -> _Room:
        if tokens != self._tokens:
            self._tokens, self._made = tokens, {}
        if layout not in self._made:
            rows = [torch.empty(tokens, size) for size in layout.sizes]
            states = [
                rows[place].as_strided((1, heads, tokens, width), (0, head_stride, layout.sizes[place], stride), offset)
                for place, offset, (_, heads, _, width), (_, head_stride, _, stride) in layout.states
            ]
            self._made[layout] = _Room(rows, list(map(address, rows)), states)
        return self._made[layout]


class ReplayedLayer:
    def __init__(self, forward: Callable[..., Tensor], recording: Recording, workspace: Workspace) -> None:
        self._forward, self._workspace = forward, workspace
        self.input_sizes = [buffer.size for buffer in recording.inputs]
        self._program = plan(recording)
        attentions = [step for step in self._program if isinstance(step, Attention)]
        states = [view for step in attentions for view in step.states]
        between = stored(self._program)
        if recording.out not in between or any(view.buffer not in between for view in states):
            raise Unavailable("a layer returns or attends to something that it did not compute")
        between.remove(recording.out)
        self._layout = _Layout(
            tuple(buffer.size for buffer in between), tuple((between.index(view.buffer), *view[1:]) for view in states)
        )
        weights = {buffer: buffer.weight for buffer in buffers_of(recording.operations) if buffer.weight is not None}
        self._weights, self._checked = list(weights.values()), list[int]()
        arguments = [*recording.inputs, recording.out, *between, *weights, *(step.out for step in attentions)]
        self.source = write_source(self._program, arguments)
        self._segments = _compiled(self.source)
        self._addresses = c_void_p * len(arguments)

    def __call__(self, *args: Any, attend: Attend, **kwargs: Any) -> Tensor:
        inputs = [each.contiguous() for each in float_tensors(args, kwargs)]
        tokens = inputs[0].shape[1]
        if [each.shape for each in inputs] != [(1, tokens, size) for size in self.input_sizes]:
            return self._forward(*args, attend=attend, **kwargs)
        _, between, states = self._workspace.room(self._layout, tokens)
        out, attended = torch.empty_like(inputs[0]), list[Tensor]()
        known = [*map(address, inputs), out.data_ptr(), *between, *self._weight_addresses()]
        addresses = self._addresses(*known)
        for index, step in enumerate(self._program):
            if isinstance(step, Segment):
                call(self._segments, addresses, index, tokens)
            else:
                query, key, value, *states = states
                attended.append(attend(step.layer, query, key, value).contiguous())
                addresses[len(known) + len(attended) - 1] = address(attended[-1])
        return out

    def _weight_addresses(self) -> list[int]:
        """Checking a weight takes longer than asking where it is, so they are checked when one has moved."""
        if self._checked != list(map(Tensor.data_ptr, self._weights)):
            self._checked = list(map(address, self._weights))
        return self._checked


def float_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for argument in (*args, *kwargs.values()):
        for each in argument if isinstance(argument, tuple) else (argument,):
            if isinstance(each, Tensor) and each.is_floating_point():
                yield each


@cache
def _compiled(source: str) -> Callable[..., int]:
    return build("layer", [c_void_p, c_int64, c_int64, c_int64], source=source)
