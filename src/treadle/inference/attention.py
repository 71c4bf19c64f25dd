"""Attention over the KV cache, and the tensors of that cache."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle.inference.layout import Chain, arrange
from treadle.models.attention import AttentionLayer


class SlotStore:
    """Named tensors with one row for each slot. They are left unwritten, so the system lends memory as they fill."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tensors: dict[str, Tensor] = {}

    def write(self, name: str, slots: Tensor, rows: Tensor) -> None:
        if name not in self._tensors:
            self._tensors[name] = rows.new_empty(self._capacity, *rows.shape[1:])
        self._tensors[name].index_copy_(0, slots, rows)

    def read(self, name: str, slots: Tensor) -> Tensor:
        return self._tensors[name].index_select(0, slots)


class CachedAttention:
    """The `attend` of one forward pass. What does not depend on the layer is worked out once."""

    def __init__(self, store: SlotStore, chains: list[Chain], device: torch.device) -> None:
        self._store = store
        self._batches = arrange(chains)
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}
        self._rows = [torch.from_numpy(batch.rows.ravel()).to(device) for batch in self._batches]
        self._slots = [torch.from_numpy(batch.slots.ravel()).to(device) for batch in self._batches]
        # For each row of the pass, the first place where it appears among the padded queries.
        _, places = np.unique(np.concatenate([batch.rows.ravel() for batch in self._batches]), return_index=True)
        self._places = torch.from_numpy(places).to(device)
        self.new_slots = torch.from_numpy(np.concatenate([c.slots[-len(c.rows) :] for c in chains])).to(device)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, heads, _, width = query.shape
        kv_heads = key.shape[1]
        name = f"layer {layer.index}"
        # Written before anything is read: a token's context may be new in this very pass.
        self._store.write(name, self.new_slots, torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], -1))
        queries = query[0].transpose(0, 1)
        masks = self._masks_for(layer.sliding_window, heads // kv_heads, query)
        outputs = []
        for rows, slots, mask in zip(self._rows, self._slots, masks, strict=True):
            groups, keys = mask.shape[0], mask.shape[-1]
            cached = self._store.read(name, slots).view(groups, keys, kv_heads, -1).transpose(1, 2)
            # Query heads that share a KV head become more rows of that head, so its keys are read once.
            folded = queries.index_select(0, rows).view(groups, -1, kv_heads, heads // kv_heads, width)
            folded = folded.transpose(1, 2).flatten(2, 3)
            output = _attend(layer, folded, cached[..., :width], cached[..., width:], mask)
            output = torch.unflatten(output, 2, (-1, heads // kv_heads)).transpose(1, 2)
            outputs.append(output.reshape(len(rows), heads, -1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._places)[None]

    def _masks_for(self, window: int | None, repeats: int, like: Tensor) -> list[Tensor]:
        if (window, repeats) not in self._masks:
            visible = [torch.from_numpy(batch.visible_within(window)).to(like.device) for batch in self._batches]
            self._masks[window, repeats] = [
                torch.where(mask, 0.0, -torch.inf).to(like.dtype).repeat_interleave(repeats, 1)[:, None]
                for mask in visible
            ]
        return self._masks[window, repeats]


def _attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=layer.scaling)
    scores = (query @ key.mT).mul_(layer.scaling / layer.softcap).tanh_().mul_(layer.softcap)
    return scores.add_(mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
