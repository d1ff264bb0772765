"""The model's states for every prefix that the sampler has seen under the current weights."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Ids
from trimtab.policy.attention import run_tree
from trimtab.policy.tree import Branch, PrefixTree


class TreeCache:
    def __init__(self, model: PreTrainedModel, tokens_per_pass: int) -> None:
        self.tree = PrefixTree()
        self._model = model
        self._tokens_per_pass = tokens_per_pass
        self._states: dict[object, Tensor] = {}
        self._computed = 0

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """The logits that follow each node. Runs the model on the nodes that are new to it."""
        for branches in _passes(self.tree.take_new(), self._tokens_per_pass):
            hidden = run_tree(self._model, branches, store=self)
            self.extend("hidden", hidden)
            self._computed += len(hidden)
        logits: Tensor = self._model.get_output_embeddings()(self._states["hidden"][list(nodes)])
        return logits

    def keep_only(self, sequences: Iterable[Ids]) -> None:
        """Forgets every node that is not on the way to one of these, and renumbers the rest."""
        tree, kept = PrefixTree(), list[int]()
        for ids in sequences:
            path = self.tree.find(ids)
            del path[bisect_left(path, self._computed) :]  # A guess may not have been run yet.
            tree.add(ids[: len(path)])
            for branch in tree.take_new():
                kept += path[branch.start :]
        for states in self._states.values():
            states[: len(kept)] = states[kept]
        self.tree, self._computed = tree, len(kept)

    def extend(self, name: object, values: Tensor) -> Tensor:
        end = self._computed + len(values)
        held = self._states.get(name, values[:0])
        if len(held) < end:
            roomier = values.new_empty((2 * end, *values.shape[1:]))
            roomier[: self._computed] = held[: self._computed]
            held = self._states[name] = roomier
        held[self._computed : end] = values
        return held


def _passes(branches: list[Branch], budget: int) -> Iterator[list[Branch]]:
    batch: list[Branch] = []
    spent = 0
    for branch in branches:
        if batch and spent + len(branch.tokens) > budget:
            yield batch
            batch, spent = [], 0
        batch.append(branch)
        spent += len(branch.tokens)
    if batch:
        yield batch
