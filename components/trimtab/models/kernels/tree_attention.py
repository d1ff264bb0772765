"""Runs an unmodified transformers model over a prefix tree.

The tree's nodes go through the model as one sequence, with their true position ids. Only attention
needs the tree's shape, so that each node attends to itself and its ancestors. `TreeAttention` is
the interface for that, and `BlockAttention` is its reference implementation.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trimtab.models.kernels.block_attention import BlockAttention
from trimtab.models.prefix_tree import Branch

TREE_ATTENTION = "trimtab_tree"
"""The `attn_implementation` that a model needs for `run_tree`. Other calls to it use SDPA."""


class TreeAttention(Protocol):
    """Computes attention for one forward pass. It is planned once, and every layer then uses it."""

    @property
    def mask(self) -> Any:
        """Returns the model's `attention_mask`, in a form that transformers passes on unchanged."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]
    ) -> Tensor:
        """Lets each new node attend to itself and its ancestors.

        Args:
            query: The new nodes' queries, [new nodes, heads, head_dim].
            key: The keys, indexed by node, [nodes, kv_heads, head_dim]. With a cache they include
                the earlier nodes, and may end in unused rows.
            value: The values, shaped like `key`.
            mask: `self.mask`, as the layer received it.
            options: What transformers passes to an attention function, such as `scaling`,
                `sliding_window` and `softcap`.

        Returns:
            The attention output, [new nodes, heads, head_dim].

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


def run_tree(
    model: PreTrainedModel,
    branches: Sequence[Branch],
    store: NodeStore | None = None,
    planner: AttentionPlanner = BlockAttention,
) -> Tensor:
    """Runs the model's body on the new nodes of a tree.

    Args:
        model: A model whose attention implementation is `TREE_ATTENTION`.
        branches: The new nodes, in the order in which `PrefixTree.take_new` returns them.
        store: The KV cache, which is needed if the branches continue nodes of an earlier pass.
        planner: The attention implementation.

    Returns:
        The last hidden state of each new node, [new nodes, hidden].
    """
    device = model.device
    tokens = [token for branch in branches for token in branch.tokens]
    positions = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches])
    attention = planner(branches, model.dtype, device)
    hidden: Tensor = model.base_model(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.from_numpy(positions).to(device)[None],
        attention_mask=attention.mask,
        use_cache=False,
        tree_pass=_TreePass(attention, store),
    ).last_hidden_state
    return hidden[0]


@dataclass(frozen=True)
class _TreePass:
    attention: TreeAttention
    store: NodeStore | None


def _attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    tree_pass: _TreePass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Maps [1, heads, nodes, head_dim] to [1, nodes, heads, head_dim], as transformers expects."""
    if tree_pass is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if tree_pass.store is not None:
        key = tree_pass.store.extend(("key", module.layer_idx), key)
        value = tree_pass.store.extend(("value", module.layer_idx), value)
    return tree_pass.attention.attend(query, key, value, attention_mask, options)[None], None


AttentionInterface.register(TREE_ATTENTION, _attention_forward)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
