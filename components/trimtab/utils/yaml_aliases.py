"""Loads YAML, and refuses a document whose aliases would make it huge or endless."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MAX_ALIASED_CHARACTERS = 1_000_000
MAX_DEPTH = 100


def load_yaml(text: str, kind: str = "safe") -> Any:
    """Loads one document with ruamel's loader of this kind.

    An alias costs nothing to load, but whatever prints, hashes or copies the value expands it.

    Raises:
        YAMLError: If the text is not valid YAML, or its aliases exceed a limit.
    """
    if "*" in text and (root := YAML(typ=kind).compose(text)):
        _measure(root, len(text) + MAX_ALIASED_CHARACTERS, {})
    return YAML(typ=kind).load(text)


def _measure(node: Node, limit: int, known: dict[Node, tuple[int, int] | None]) -> tuple[int, int]:
    """Returns the size and the depth of a node with its aliases expanded, visiting it only once."""
    if isinstance(node, ScalarNode):
        return 1 + len(node.value), 0
    if node not in known:
        known[node] = None
        is_mapping = isinstance(node, MappingNode)
        children = [each for pair in node.value for each in pair] if is_mapping else node.value
        sizes, depths = zip((1, 0), *(_measure(c, limit, known) for c in children), strict=True)
        known[node] = sum(sizes), 1 + max(depths)
    if (measured := known[node]) is None:
        problem = "this value contains an alias of itself"
    elif measured[0] > limit:
        problem = f"aliases (*name) may add at most {MAX_ALIASED_CHARACTERS:,} characters"
    elif measured[1] > MAX_DEPTH:
        problem = f"values may be nested at most {MAX_DEPTH} deep"
    else:
        return measured
    raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
