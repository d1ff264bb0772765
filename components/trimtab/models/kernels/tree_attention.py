"""Runs an unmodified transformers model over a prefix tree.

The tree's nodes go through the model as one sequence, with their true position ids. Only attention
needs the tree's shape, so that each node attends to itself and its ancestors. `TreeAttention` is
the interface for that, and `BlockAttention` is its reference implementation.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from trimtab.models.inputs import Inputs, run_body
from trimtab.models.kernels.block_attention import BlockAttention
from trimtab.models.prefix_tree import Branch

TREE_ATTENTION = "trimtab_tree"
"""The `attn_implementation` that a model needs for `run_tree`. Other calls to it use SDPA."""
TREE_OR_EAGER_ATTENTION = "trimtab_tree_or_eager"
"""The same, for a model whose other calls need its eager attention, as soft caps and sinks do."""


class TreeAttention(Protocol):
    """Computes attention for one forward pass. It is planned once, and every layer then uses it."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """Lets each new node attend to itself and its ancestors.

        Args:
            query: The new nodes' queries, [new nodes, heads, head_dim].
            key: The keys, indexed by node, [nodes, kv_heads, head_dim]. With a cache they include
                the earlier nodes, and may end in unused rows.
            value: The values, [nodes, kv_heads, value_dim].
            options: What transformers passes to an attention function: `scaling`, and perhaps
                `sliding_window`, `softcap` and the attention sinks `s_aux`, [heads].

        Returns:
            The attention output, [new nodes, heads, value_dim].

        Raises:
            NotImplementedError: For an option that it cannot honour. The start-up probe then
                selects the padded path.
        """


AttentionPlanner = Callable[[Sequence[Branch], torch.dtype, torch.device], TreeAttention]
"""Plans a pass over the new nodes of these branches. The class `BlockAttention` is one."""


class NodeStore(Protocol):
    """Keeps the keys and values of nodes from earlier passes."""

    def extend(self, name: object, values: Tensor) -> Tensor:
        """Stores the new nodes' `values` under `name`, and returns those of all nodes."""


@dataclass(frozen=True)
class TreePass:
    """Holds what every layer needs in one pass."""

    attention: TreeAttention
    store: NodeStore | None = None
    compile: bool = False
    """Whether the layers run compiled, if `compile_layers` has prepared them."""


def run_tree(
    model: PreTrainedModel,
    branches: Sequence[Branch],
    store: NodeStore | None = None,
    planner: AttentionPlanner = BlockAttention,
    compile: bool = False,
) -> Tensor:
    """Runs the model's body on the new nodes of a tree.

    Args:
        model: A model whose attention implementation is `TREE_ATTENTION`.
        branches: The new nodes, in the order in which `PrefixTree.take_new` returns them.
        store: The KV cache, which is needed if the branches continue nodes of an earlier pass.
        planner: The attention implementation.
        compile: Whether the layers run compiled.

    Returns:
        The last hidden state of each new node, [new nodes, hidden].
    """
    tree_pass = TreePass(planner(branches, model.dtype, model.device), store, compile)
    return run_nodes(model, Inputs.of(branches, model.device), tree_pass)


def run_nodes(model: PreTrainedModel, inputs: Inputs, tree_pass: TreePass) -> Tensor:
    """Maps one row of nodes to their last hidden states, [nodes, hidden]."""
    # transformers takes any 4D mask as finished, and so builds none of its own.
    mask = inputs.tokens.new_empty((1, 1, 0, 0), dtype=torch.bool)
    return run_body(model, inputs, attention_mask=mask, use_cache=False, tree_pass=tree_pass)[0]


def positions_of(branches: Sequence[Branch]) -> NDArray[np.int64]:
    """Returns each new node's index in its sequence."""
    return np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches])


def _attention_forward(
    is_eager: bool,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    tree_pass: TreePass | None = None,
    **options: Any,
) -> Any:
    """Maps [1, heads, nodes, head_dim] to [1, nodes, heads, head_dim], as transformers expects."""
    if tree_pass is None:
        modeling = sys.modules[type(module).__module__]
        stock = modeling.eager_attention_forward if is_eager else sdpa_attention_forward
        return stock(module, query, key, value, attention_mask, **options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if tree_pass.store is not None:
        key = tree_pass.store.extend(("key", module.layer_idx), key)
        value = tree_pass.store.extend(("value", module.layer_idx), value)
    return tree_pass.attention.attend(query, key, value, options)[None], None


AttentionInterface.register(TREE_ATTENTION, partial(_attention_forward, False))
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
AttentionInterface.register(TREE_OR_EAGER_ATTENTION, partial(_attention_forward, True))
AttentionMaskInterface.register(TREE_OR_EAGER_ATTENTION, eager_mask)
