"""The turn loop of one episode.

`run_episode` does no I/O. It yields each environment call and actor request, so that
`RolloutScheduler` can batch the requests of many episodes.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trimtab.chat.formats import why_invalid
from trimtab.chat.prompts import PromptBuilder, PromptObservation
from trimtab.envs.contract import Observation, Step
from trimtab.episodes import Episode, StopReason, Task, ToolCall, Turn, observation_key
from trimtab.errors import EpisodeError
from trimtab.images import with_images
from trimtab.rollout.env_runner import EnvCall, TurnResult
from trimtab.rollout.rewards import add_rewards
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import ActorRequest, Reply
from trimtab.utils.hashing import derive_seed, digest, digest_text

EpisodeGenerator = Generator[EnvCall | ActorRequest, Any, Episode]
"""The caller sends it the result of whatever it yields, or throws an EpisodeError into it."""

_MAX_ENDING_CHARACTERS = 2000  # No prompt limit has applied to the last observation.
_NO_OBSERVATION = PromptObservation("")
_NO_STEP = Step(Observation(""))


@dataclass(frozen=True)
class EpisodeConfig:
    """Holds what all episodes of one environment have in common."""

    prompts: PromptBuilder
    limits: RolloutSettings
    fixed_actions: tuple[str, ...] | None
    """The admissible actions, for observations that list none."""
    has_reward_functions: bool


@dataclass
class EpisodeState:
    """Holds an episode between two turns, as plain data that can be pickled.

    To start from a prefix, give the first four fields. The replay recomputes the others.
    """

    task: Task
    seed: int
    """The environment's seed, which the episodes of a group share."""
    index: int = 0
    """The episode's index in its group. Another index samples other replies."""
    turns: tuple[Turn, ...] = ()
    observation: PromptObservation = _NO_OBSERVATION
    """What the next prompt shows."""
    state_key: str = ""
    """The key of the state that the next turn acts on."""
    last_step: Step = _NO_STEP


def run_episode(
    config: EpisodeConfig, start: EpisodeState, follows_expert: bool = False
) -> EpisodeGenerator:
    """Runs one episode to its end, and returns it with unweighted rewards.

    Environments cannot be copied, so the turns in `start` are replayed from a reset, without the
    actor. They keep their replies, tokens and `train` flags, and their rewards are recomputed. If
    the replay does not reproduce their prompts and state keys, the episode ends in an error.

    Args:
        config: The prompt format and the limits, which count the replayed turns too.
        start: The task, the seeds and any turns that were already taken. It is not modified.
        follows_expert: Whether to put the environment's expert action in each request.
    """
    state = EpisodeState(start.task, start.seed, start.index)
    try:
        stop_reason = yield from _run_turns(config, state, start.turns, follows_expert)
        if len(state.turns) < len(start.turns):
            raise EpisodeError(
                f"the prefix has {len(start.turns)} turns, but its replay ended after "
                f"{len(state.turns)} ({stop_reason})"
            )
        episode = _to_episode(state, stop_reason)
        to_reward = episode if config.has_reward_functions and episode.turns else None
        return add_rewards(episode, (yield EnvCall("finish", (to_reward,))))
    except EpisodeError as error:
        return _to_episode(state, StopReason.ERROR, str(error))


def _run_turns(
    config: EpisodeConfig, state: EpisodeState, prefix: Sequence[Turn], follows_expert: bool
) -> Generator[EnvCall | ActorRequest, Any, StopReason]:
    first: Observation = yield EnvCall("reset", (state.task.alone, state.seed))
    state.observation = PromptObservation(
        first.text, first.actions, first.goal, images=tuple(first.images)
    )
    state.state_key = first.state_key or observation_key(first.text, first.images)
    while len(state.turns) < config.limits.max_turns and _actions_left(config, state) != 0:
        request = _next_request(config, state)
        if follows_expert:  # Also in a replay, since an expert may keep state of its own.
            request = replace(request, expert_action=(yield EnvCall("expert_action")))
        if len(state.turns) < len(prefix):
            turn = _replayed_turn(state, request, prefix[: len(state.turns) + 1])
        else:
            response: Reply | StopReason = yield request
            if isinstance(response, StopReason):
                return response
            turn = _new_turn(state, request, response)
        yield from _act(config, state, turn)
        if state.last_step.done:
            return StopReason.VOID if state.last_step.void else StopReason.DONE
    return StopReason.TURN_LIMIT


def _act(
    config: EpisodeConfig, state: EpisodeState, turn: Turn
) -> Generator[EnvCall, TurnResult, None]:
    """Runs the actions in the turn's reply, and advances `state` past the turn."""
    settings, limit = config.prompts.settings, _actions_left(config, state)
    parsed = config.prompts.format.parse(turn.reply, turn.tools)
    parsed = replace(parsed, actions=parsed.actions[:limit], calls=parsed.calls[:limit])
    earlier = state.turns
    state.turns = (*earlier, turn)  # Recorded now, so that its tokens count if the call fails.
    result = yield EnvCall("act", (parsed, settings.actions_per_turn > 1))
    reason = why_invalid(config.prompts.format, parsed, turn.stop_reason) or result.invalid_reason
    turn = replace(turn, actions=tuple(result.actions), rewards=result.rewards)
    turn = replace(turn, valid=not reason, invalid_reason=reason)
    state.turns, state.last_step = (*earlier, turn), result.last_step

    observation = result.last_step.observation
    shown = result.tool_results or [observation]
    text = "\n".join(each.text for each in shown)
    images = tuple(image for each in shown for image in each.images)
    results = tuple(with_images(each.text, each.images) for each in result.tool_results)
    goal = observation.goal or state.observation.goal
    state.observation = PromptObservation(text, observation.actions, goal, results, images)
    if result.state_key:
        state.state_key = result.state_key
    elif settings.format != "tags":
        state.state_key = _history_key(state.state_key, result.executed)
    elif result.executed:
        state.state_key = observation_key(text, images)


def _history_key(key: str, executed: Sequence[tuple[str | ToolCall, Observation]]) -> str:
    """Adds what was run to a key, since a result such as "OK" does not identify the state.

    A call that was refused changes nothing, and nor does the way that calls are split into turns.
    """
    for action, result in executed:
        done = action if isinstance(action, str) else [action.name, dict(action.arguments)]
        key = digest([key, done, digest_text(result.text), [each.hash for each in result.images]])
    return key


def _actions_left(config: EpisodeConfig, state: EpisodeState) -> int | None:
    limit = config.limits.max_actions
    return None if limit is None else limit - sum(len(turn.actions) for turn in state.turns)


def _next_request(config: EpisodeConfig, state: EpisodeState) -> ActorRequest:
    actions = state.observation.actions
    return ActorRequest(
        messages=config.prompts.messages(state.turns, state.observation),
        tools=config.prompts.tools,
        admissible=config.fixed_actions if actions is None else actions,
        seed=derive_seed(state.seed, state.index, len(state.turns)),
        group=state.seed,
        part=state.task.part,
    )


def _new_turn(state: EpisodeState, request: ActorRequest, reply: Reply) -> Turn:
    """Builds a turn whose actions have not been run yet."""
    return Turn(
        messages=request.messages,
        observation=state.observation.text,
        state_key=state.state_key,
        reply=reply.text,
        actions=(),
        rewards={},
        valid=False,
        stop_reason=reply.stop_reason,
        tokens=reply.tokens,
        policy_version=reply.policy_version,
        tools=request.tools,
        images=state.observation.images,
    )


def _replayed_turn(state: EpisodeState, request: ActorRequest, prefix: Sequence[Turn]) -> Turn:
    """Returns the last turn of `prefix`, after checking that the replay has reached it."""
    recorded = prefix[-1]
    # Imported logs and earlier releases made their keys of the text, whatever the state was.
    old_keys = [recorded.observation_key]
    old_keys += [digest([each.state_key, each.actions, old_keys[0]]) for each in prefix[-2:-1]]
    has_same_prompt = (request.messages, request.tools) == (recorded.messages, recorded.tools)
    if not (has_same_prompt and recorded.state_key in (state.state_key, *old_keys)):
        raise EpisodeError(
            f"the replay of the prefix reached another prompt or state at turn "
            f"{len(state.turns) + 1}. It needs a deterministic environment, and the task, seed and "
            "prompt settings that the prefix was made with"
        )
    return replace(recorded, state_key=state.state_key, actions=(), rewards={}, valid=False)


def _to_episode(state: EpisodeState, stop_reason: StopReason, error: str | None = None) -> Episode:
    last, turns = state.last_step, state.turns
    if stop_reason is StopReason.VOID:
        turns = tuple(replace(turn, train=False) for turn in turns)
    score = sum(turn.reward for turn in turns) if last.score is None else last.score
    ending = "" if error else state.observation.text[:_MAX_ENDING_CHARACTERS]
    images = () if error else state.observation.images
    return Episode(
        state.task.id,
        turns,
        stop_reason,
        last.success,
        score,
        error,
        ending=ending,
        ending_images=images,
    )
