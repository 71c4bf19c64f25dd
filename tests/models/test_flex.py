"""Flex attention has no backward pass on a CPU, so here its mask and forward pass are tested, and the check itself."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.models import tiny_model_folder
from tests.support.samples import random_forest
from treadle.models import flex
from treadle.models.attention import AttentionLayer, TreeAttention
from treadle.models.config import ModelConfig
from treadle.models.flex import BLOCK, FlexTreeAttention, tree_block_mask
from treadle.models.loading import load_model
from treadle.models.startup_check import obstacle_in_kernel
from treadle.orchestrator.packing import pack


def forest(seed, max_added):
    [batch] = pack(random_forest(np.random.default_rng(seed), 8, max_added, vocab=50), 10**6).micro_batches
    return torch.tensor(batch.depths).long(), torch.tensor(batch.subtree_end).long()


def dense_mask(depths, window):
    """From depths alone: in depth-first order, a token's ancestors are the latest token at each smaller depth."""
    seen, path = torch.zeros(len(depths), len(depths), dtype=torch.bool), []
    for token, depth in enumerate(depths.tolist()):
        path = [*path[:depth], token]
        seen[token, path[-(window or 0) :]] = True
    return seen


def tokens_of_blocks(counts, columns):
    chosen = torch.zeros(columns.shape[-2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        chosen[row, columns[0, 0, row, :count].long()] = True
    return chosen.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


@pytest.mark.parametrize("window", [None, 1, 50, 300])
@pytest.mark.parametrize(("seed", "max_added"), [(0, 10), (1, 100), (2, 500), (3, 500)])
def test_the_block_mask_is_the_dense_mask(seed, max_added, window):
    depths, subtree_end = forest(seed, max_added)
    mask, length = tree_block_mask(depths, subtree_end, window), len(depths)
    partial = tokens_of_blocks(mask.kv_num_blocks, mask.kv_indices)
    full = tokens_of_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    # As the kernel reads it: `mask_mod` is asked only in partial blocks.
    seen = full | (partial & create_mask(mask.mask_mod, 1, 1, *mask.shape[-2:], "cpu")[0, 0])
    padding = torch.eye(len(seen) - length, dtype=torch.bool)
    assert torch.equal(seen, torch.block_diag(dense_mask(depths, window), padding))
    assert not (full & partial).any()
    if window is None:
        needed = seen.view(-1, BLOCK, len(seen) // BLOCK, BLOCK).any(3).any(1)
        assert torch.equal((full | partial)[::BLOCK, ::BLOCK], needed)
        assert full.any() == (max_added == 500)


def test_no_tensor_grows_with_pairs_of_tokens():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            sizes.extend(each.numel() for each in (result if isinstance(result, tuple) else [result]))
            return result

    index = torch.arange(65536)
    with Sizes():
        tree_block_mask(index % 4096, index // 4096 * 4096 + 4096, None)
    assert len(index) <= max(sizes) <= 2 * (len(index) // BLOCK) ** 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_forward_pass_is_that_of_tree_attention(monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)  # Compiling for a CPU takes most of a minute.
    tree, generator = forest(1, 100), torch.Generator().manual_seed(0)
    states = [torch.randn(1, heads, len(tree[0]), 16, generator=generator) for heads in (4, 2, 2)]
    layer = AttentionLayer(0, 0.5, 40, 2.0)
    with torch.no_grad():
        torch.testing.assert_close(FlexTreeAttention(*tree)(layer, *states), TreeAttention(*tree)(layer, *states))


def test_the_kernel_is_not_compiled_again_for_a_full_block_or_a_frozen_projection(monkeypatch):
    variants = set()

    def kernel(*states, **_):
        variants.update((each.stride(), each.requires_grad) for each in states)
        return states[0]

    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    for length in (200, 2 * BLOCK):
        # As a model makes them. With one head they count as contiguous, whatever that dimension's stride.
        states = [torch.zeros(1, length, 1, 16, requires_grad=needs).transpose(1, 2) for needs in (True, False, True)]
        attend = FlexTreeAttention(torch.arange(length), torch.full((length,), length))
        attend(AttentionLayer(0, 1, None, None), *states)
    assert len(variants) == 1


def test_the_start_up_check_finds_a_kernel_that_is_wrong_only_in_its_gradient(tmp_path):
    def wrong_gradient(*tree):
        return lambda layer, q, k, v: TreeAttention(*tree)(layer, q, 1.1 * k - 0.1 * k.detach(), v)

    def no_window(*tree):
        return lambda layer, *states: TreeAttention(*tree)(AttentionLayer(0, layer.scaling, None, 1.0), *states)

    def broken(*tree):
        raise RuntimeError("no compiler")

    folder = tiny_model_folder(tmp_path, "gemma", sliding_window=1024)
    model = load_model(ModelConfig(name=str(folder), device="cpu", dtype="bfloat16"))
    assert obstacle_in_kernel(model, TreeAttention) is None
    assert "key gradient is wrong" in obstacle_in_kernel(model, wrong_gradient)
    assert "output is wrong" in obstacle_in_kernel(model, no_window)
    assert "no compiler" in obstacle_in_kernel(model, broken)
