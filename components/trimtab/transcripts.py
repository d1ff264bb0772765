"""Formats episodes as readable text."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from trimtab.episodes import Episode


def outcome(episode: Episode) -> str:
    """Summarizes an episode in one line: success, length, return and stop reason."""
    result = "won" if episode.success else "did not win"
    ending = episode.error or episode.stop_reason.value
    return f"{result} in {len(episode.turns)} turns, return {episode.total_reward:.3g} ({ending})"


def observations(episode: Episode) -> list[str]:
    """Returns each turn's observation. The first is taken from its prompt, to include the goal."""
    return [
        turn.observation if number or not turn.messages else turn.messages[-1]["content"]
        for number, turn in enumerate(episode.turns)
    ]


def transcript(episode: Episode) -> str:
    """Formats every observation, reply and reward of an episode."""
    blocks = [f"Task {episode.task_id}: {outcome(episode)}"]
    for turn, observation in zip(episode.turns, observations(episode), strict=True):
        notes = f"reward {turn.reward:.3g}" + ("" if turn.valid else ", invalid")
        blocks.append(f"{observation}\n> {turn.reply}  [{notes}]")
    return "\n\n".join(blocks)


def sample_transcripts(episodes: Sequence[Episode], count: int = 8) -> str:
    """Formats up to `count` episodes, alternating between successes and failures."""
    successes = [episode for episode in episodes if episode.success]
    failures = [episode for episode in episodes if not episode.success]
    mixed = filter(None, chain.from_iterable(zip_longest(successes, failures)))
    return f"\n\n{'=' * 60}\n".join(map(transcript, islice(mixed, count))) + "\n"
