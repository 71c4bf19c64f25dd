"""The trained weights as folders that other programs load."""

from pathlib import Path

import torch
from torch import Tensor

from treadle.models.loading import LoadedModel, whole_folder
from treadle.trainer.sharding import gathered

Weights = dict[str, Tensor]


def collect_weights(model: LoadedModel, masters: Weights, dtype: torch.dtype, *, keep: bool) -> Weights:
    """On the CPU: all of the model's, or under LoRA the adapter's. Every rank must call it, and one should `keep`."""
    parameters = dict(model.module.named_parameters())
    master_of = {parameters[name]: master for name, master in masters.items()}
    named = {name: parameters[name] for name in masters} if model.adapter else model.module.state_dict(keep_vars=True)
    copies: dict[Tensor, Tensor] = {}  # Tied weights stay one tensor.
    for weight in dict.fromkeys(named.values()):
        whole = gathered(master_of.get(weight, weight).detach(), model.device)
        if keep:
            copies[weight] = whole.to("cpu", dtype if weight in master_of else whole.dtype)
    return {name: copies[weight] for name, weight in named.items()} if keep else {}


def write_export(model: LoadedModel, weights: Weights, folder: Path) -> None:
    """A Hugging Face folder with its tokenizer. Under LoRA the weights are merged, and the adapter is in `adapter/`."""
    with whole_folder(folder) as new:
        if model.adapter:
            model.adapter.save(new / "adapter", weights)
            model.merged_with(new / "adapter").write(new, with_tokenizer=True)
        else:
            model.write(new, with_tokenizer=True, weights=weights)


def write_for_engine(model: LoadedModel, weights: Weights, folder: Path, *, untied: bool) -> None:
    with whole_folder(folder) as new:
        if model.adapter:
            model.adapter.save(new, weights)
        else:
            model.write(new, with_tokenizer=False, weights=weights, untied=untied)
