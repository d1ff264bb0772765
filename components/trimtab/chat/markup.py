"""Finds reasoning, code blocks, boxed answers and ReAct labels in a reply."""

import re

BOX = "\\boxed{"
_CODE_BLOCK = re.compile(r"```([^\s`]*+)[ \t]*\r?\n(.*?)```", re.DOTALL)
_LABEL = re.compile(r"^[ \t*]*+(thought|action)(?: ?\d+)?\**:\**", re.IGNORECASE | re.MULTILINE)


def split_reasoning(reply: str) -> tuple[str, str]:
    """Returns the reasoning with its tags, and the rest. The opening tag may be in the prompt."""
    reasoning, closing, rest = reply.rpartition("</think>")
    if not closing and reply.lstrip().startswith("<think>"):
        return reply, ""
    return reasoning + closing, rest


def reasoning_text(reasoning: str) -> str:
    """Returns the reasoning that `split_reasoning` found, without its tags."""
    return reasoning.removesuffix("</think>").replace("<think>", "", 1).strip()


def first_code_block(text: str) -> tuple[str, int] | None:
    """Returns the code of the first Python or untagged block, and the index where it ends."""
    for block in _CODE_BLOCK.finditer(text):
        if block[1].lower() in ("", "py", "python"):
            return block[2], block.end()
    return None


def last_boxed(text: str) -> str | None:
    """Returns the content of the last box, or None if there is none or it is not closed."""
    if BOX not in text:
        return None
    inside, depth = text.rpartition(BOX)[2], 1
    for brace in re.finditer(r"\\.|[{}]", inside):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return inside[: brace.start()]
    return None


def read_react(reply: str) -> tuple[str, str] | None:
    """Returns the thought and action of a "Thought: … Action: …" reply, if it has one action."""
    preamble, *pieces = _LABEL.split(reply)
    labelled = [(a.lower(), b.strip()) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    actions = [text for label, text in labelled if label == "action"]
    thoughts = [preamble.strip(), *(text for label, text in labelled if label == "thought")]
    if len(actions) != 1 or not actions[0]:
        return None
    return " ".join(filter(None, thoughts)), actions[0]
