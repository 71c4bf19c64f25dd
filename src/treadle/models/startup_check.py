"""Decides how a model may be run, by comparing Treadle's ways of running it with its plain forward pass."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treadle.core.errors import UsageError
from treadle.models.attention import IMPLEMENTATION, AttentionLayer, TreeAttention

if TYPE_CHECKING:
    from treadle.models.loading import LoadedModel

_TRUNK, _TWIG = 4, 5
"""The probe is a trunk with two twigs, of this many tokens. Its second branch is the one compared."""
_TOLERANCE = 1e-3
"""As a share of the largest logit."""


@torch.no_grad()
def choose_attention(model: "LoadedModel") -> str | None:
    """Takes a model with eager attention, and gives it the fastest that agrees. Returns why it cannot share, if so."""
    generator = torch.Generator().manual_seed(0)
    tree = torch.randint(model.vocab_size, (_TRUNK + 2 * _TWIG,), generator=generator).to(model.device)
    branch = _second_branch(tree)
    expected = model.module(input_ids=branch[None], use_cache=False).logits[0]

    obstacle = _obstacle_in_config(model.text_config) or _obstacle_in_probe(model, tree, expected)
    model.shares_prefixes = obstacle is None
    if model.shares_prefixes:
        return None
    for implementation in ("sdpa", "eager"):
        with suppress(ValueError):  # Raised for an implementation that the model does not have.
            model.module.set_attn_implementation(implementation)
            hidden = model.hidden_states(branch, torch.arange(len(branch), device=model.device), None)
            if _agree(model.logits(hidden), expected):
                return obstacle
    raise UsageError(
        f"{model.name} is not supported: its output head applied to its last hidden states does not give "
        "the logits of its plain forward pass"
    )


def _obstacle_in_config(config: Any) -> str | None:
    """What only shows in sequences longer than any probe."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    if getattr(config, "attention_chunk_size", None):
        return "its attention is chunked"
    rope = getattr(config, "rope_parameters", None) or {}
    if any(isinstance(kind, dict) and kind.get("rope_type") == "longrope" for kind in (rope, *rope.values())):
        return "its rotary embedding depends on the sequence's length"
    return None


def _obstacle_in_probe(model: "LoadedModel", tree: Tensor, expected: Tensor) -> str | None:
    size, fork = len(tree), _TRUNK + _TWIG
    depths = torch.tensor([*range(fork), *range(_TRUNK, fork)], device=model.device)
    subtree_end = torch.tensor([size] * _TRUNK + [fork] * _TWIG + [size] * _TWIG, device=model.device)
    attention = TreeAttention(depths, subtree_end)
    windows = []

    def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        windows.append(layer.sliding_window)
        return attention(layer, query, key, value)

    try:
        model.module.set_attn_implementation(IMPLEMENTATION)
        model.shares_prefixes = True
        logits = model.logits(_second_branch(model.hidden_states(tree, depths, attend)))
    except Exception as error:  # Whatever it is, the plain path is checked next.
        return f"it does not run with tree attention ({type(error).__name__}: {error})"
    stated = _stated_windows(model.text_config)
    if len(windows) != len(stated):
        return "not every layer goes through transformers' attention interface"
    if windows != stated:
        return "its layers do not report the sliding windows of its config"
    if not _agree(logits, expected):
        return "a probe tree does not give the logits of its plain forward pass"
    return None


def _stated_windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _second_branch(tree: Tensor) -> Tensor:
    return torch.cat([tree[:_TRUNK], tree[-_TWIG:]])


def _agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).abs().max() <= _TOLERANCE * expected.abs().max())
