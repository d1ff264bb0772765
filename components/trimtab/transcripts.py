"""Formats episodes as readable text."""

from collections.abc import Sequence
from itertools import chain, groupby, islice, zip_longest
from typing import TYPE_CHECKING

from trimtab.episodes import Episode, Row, Turn, vocabulary_ids
from trimtab.images import Content, content_of, content_text, images_of, with_images

if TYPE_CHECKING:
    from trimtab.chat.tokenization import ChatTokenizer

_MARKS, _GREEN_MARKS = "⟦{}⟧", "\x1b[32m⟦{}⟧\x1b[0m"
# A terminal would act on these characters, and the user would not see them.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


def outcome(episode: Episode) -> str:
    """Summarizes an episode in one line: success, length, return and stop reason."""
    result = "won" if episode.success else "did not win"
    ending = episode.error or episode.stop_reason.value
    return f"{result} in {len(episode.turns)} turns, return {episode.total_reward:.3g} ({ending})"


def observations(episode: Episode) -> list[Content]:
    """Returns each turn's observation. The first is taken from its prompt, to include the goal."""
    return [
        with_images(turn.observation, turn.images)
        if number or not turn.messages
        else _opening(turn)
        for number, turn in enumerate(episode.turns)
    ]


def _opening(turn: Turn) -> Content:
    """An agent may send its pictures in a message before the last."""
    content: Content = turn.messages[-1]["content"]
    earlier = images_of(turn.messages[:-1])
    return content_of(*earlier, content) if earlier else content


def transcript(episode: Episode) -> str:
    """Formats every observation, reply and reward of an episode."""
    blocks = [f"Task {episode.task_id}: {outcome(episode)}"]
    for turn, observation in zip(episode.turns, observations(episode), strict=True):
        notes = f"reward {turn.reward:.3g}" + ("" if turn.valid else ", invalid")
        blocks.append(f"{content_text(observation)}\n> {turn.reply}  [{notes}]")
    return "\n\n".join(blocks)


def sample_transcripts(episodes: Sequence[Episode], count: int = 8) -> str:
    """Formats up to `count` episodes, alternating between successes and failures."""
    successes = [episode for episode in episodes if episode.success]
    failures = [episode for episode in episodes if not episode.success]
    mixed = filter(None, chain.from_iterable(zip_longest(successes, failures)))
    return f"\n\n{'=' * 60}\n".join(map(transcript, islice(mixed, count))) + "\n"


def trained_text(
    chat_tokenizer: "ChatTokenizer", episode: Episode, colour: bool = False, line: int | None = None
) -> str:
    """Decodes the tokens that the model trains on, with those in the loss between ⟦ and ⟧.

    A turn that only extends the tokens of the one before is shown in the same sequence.

    Args:
        chat_tokenizer: The model's tokenizer and chat template.
        episode: The episode. Only the turns with `train` set enter the loss.
        colour: Whether to also make those tokens green, for a terminal.
        line: The episode's line in a log file, for the heading.
    """
    rows: list[Row] = []
    for row in (chat_tokenizer.row(turn) for turn in episode.turns if turn.train):
        if rows and row.ids[: len(rows[-1].ids)] == rows[-1].ids:
            shared = rows.pop().mask
            row = Row(row.ids, shared + row.mask[len(shared) :])
        rows.append(row)
    lines = [f"=== Task {episode.task_id}".translate(_ESCAPES) + (f", line {line}" if line else "")]
    for number, row in enumerate(rows, start=1):
        counts = f"{len(row.ids)} tokens, of which the {sum(row.mask)} in ⟦ ⟧ are trained"
        lines.append(f"--- Sequence {number} of {len(rows)}: {counts}")
        lines.append(_mark_trained(chat_tokenizer, row, _GREEN_MARKS if colour else _MARKS))
    return "\n".join(lines if rows else [*lines, "No turn of this episode is trained."])


def _mark_trained(chat_tokenizer: "ChatTokenizer", row: Row, marks: str) -> str:
    marked, decoded, end, ids = "", "", 0, list(vocabulary_ids(row.ids))
    for is_trained, run in groupby(row.mask):
        end += len(list(run))
        # Decoded alone, a run would lose its leading space under SentencePiece.
        text = str(chat_tokenizer.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))
        piece, decoded = text[len(decoded) :].translate(_ESCAPES), text
        marked += marks.format(piece) if is_trained else piece
    return marked
