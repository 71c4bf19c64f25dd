"""Turns a recording into steps. All that lies between two matrix products becomes one loop over the tokens, in C."""

from collections import defaultdict
from typing import NamedTuple

from treadle.inference.replay.recording import Attention, Buffer, Elementwise, Mean, Product, Recording, View
from treadle.models.native.build import Unavailable
from treadle.models.native.calls import MULTIPLE

_Stage = list[Elementwise | Mean]

_FUNCTION = """#include "vectors.h"

int layer(float *const *buffers, int64_t stage, int64_t tokens, int64_t threads) {{
{}
    return 0;
}}
"""
_STAGE = """    if (stage == {}) {{
#pragma omp parallel for num_threads(threads) if (tokens > 4)
        for (int64_t token = 0; token < tokens; token++) {{
            {}
        }}
    }}"""


class Program(NamedTuple):
    steps: list[int | Product | Attention]
    """A number is a stage of `source`."""
    buffers: list[Buffer]
    """Those that outlive a stage, in the order that `source` takes them."""
    source: str


def write_program(recording: Recording) -> Program:
    steps = _in_stages(recording)
    users: defaultdict[Buffer, set[int]] = defaultdict(set)
    for buffer in (*recording.inputs, recording.out):
        users[buffer].add(-1)
    for index, step in enumerate(steps):
        for buffer in _buffers_of(step):
            users[buffer].add(index)
    lasting = [buffer for buffer, indices in users.items() if _lasts(buffer, indices, steps)]
    stages = [
        _STAGE.format(index, "\n            ".join(_statements(step, lasting)))
        for index, step in enumerate(steps)
        if isinstance(step, list)
    ]
    numbered = [index if isinstance(step, list) else step for index, step in enumerate(steps)]
    return Program(numbered, lasting, _FUNCTION.format("\n".join(stages)))


def _lasts(buffer: Buffer, users: set[int], steps: list[_Stage | Product | Attention]) -> bool:
    return buffer.weight is not None or len(users) > 1 or not isinstance(steps[min(users)], list)


def _in_stages(recording: Recording) -> list[_Stage | Product | Attention]:
    """A product that needs nothing from the open stage goes before it, and joins any other of the same rows."""
    steps: list[_Stage | Product | Attention] = []
    stage: _Stage = []
    for operation in recording.operations:
        if isinstance(operation, Elementwise | Mean):
            stage.append(operation)
            continue
        if {each.out.buffer for each in stage} & {*_buffers_of(operation)}:
            steps.append(stage)
            stage = []
        last = steps[-1] if steps else None
        if isinstance(operation, Product) and isinstance(last, Product) and last.rows is operation.rows:
            operation = Product(last.rows, last.weights + operation.weights, last.outs + operation.outs)
            steps.pop()
        steps.append(operation)
    return [*steps, stage]


def _buffers_of(step: _Stage | Product | Attention) -> list[Buffer]:
    if isinstance(step, Product):
        return [step.rows, *step.outs]
    if isinstance(step, Attention):
        return [*(view.buffer for view in step.states), step.out]
    return [view.buffer for each in step for view in (*each.inputs, each.out) if isinstance(view, View)]


def _statements(stage: _Stage, lasting: list[Buffer]) -> list[str]:
    names = {buffer: f"b{index}" for index, buffer in enumerate(dict.fromkeys(_buffers_of(stage)))}
    declarations = [
        f"float *{name} = buffers[{lasting.index(buffer)}] + token * {buffer.size if buffer.weight is None else 0};"
        if buffer in lasting
        else f"_Alignas(64) float {name}[{buffer.size}];"
        for buffer, name in names.items()
    ]
    return [*declarations, *(_loops(operation, names) for operation in stage)]


def _loops(operation: Elementwise | Mean, names: dict[Buffer, str]) -> str:
    def start(view: View) -> str:
        return " + ".join([names[view.buffer], str(view.offset), *(f"i{d} * {view.strides[d]}" for d in dimensions)])

    def element(view: View | float) -> str:
        if isinstance(view, float):
            return f"((float){view.hex()})"
        return f"VECTOR_AT({start(view)})" if by_vectors and view.strides[-1] else f"(*({start(view)}))"

    out, views = operation.out, [view for view in operation.inputs if isinstance(view, View)]
    dimensions = [dimension for dimension, size in enumerate(out.shape) if size != 1]
    by_vectors = views[0].shape[-1] % MULTIPLE == 0 and max(view.strides[-1] for view in views) == 1
    if isinstance(operation, Mean):
        body, needs_vectors = f"*({start(out)}) = mean({start(views[0])}, {views[0].shape[-1]});", True
    else:
        needs_vectors = "silu" in operation.formula
        by_vectors = by_vectors and out.strides[-1] == 1 and "sqrt" not in operation.formula
        body = f"{element(out)} = {operation.formula.format(*map(element, operation.inputs))};"
    if needs_vectors and not by_vectors:
        raise Unavailable(f"a layer has a width that is not a multiple of {MULTIPLE}")
    strides = {len(out.shape) - 1: "LANES"} if by_vectors else {}
    return (
        "".join(f"for (int i{d} = 0; i{d} < {out.shape[d]}; i{d} += {strides.get(d, 1)}) " for d in dimensions) + body
    )
