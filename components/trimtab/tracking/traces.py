"""Logs episodes as MLflow traces, with a span for each model call and each tool call.

The spans are written straight to the store in batches. MLflow's tracing API would write them one
by one, through a global exporter that the user's own code may have configured.
"""

import json
import time
from collections.abc import Container, Iterator, Sequence
from itertools import count
from typing import Any

from mlflow.entities import (
    AssessmentSource,
    Feedback,
    Span,
    SpanType,
    TraceInfo,
    TraceLocation,
    TraceState,
)
from mlflow.exceptions import MlflowException
from mlflow.tracing.client import TracingClient
from mlflow.tracing.constant import SpanAttributeKey, TraceMetadataKey, TraceTagKey

from trimtab.episodes import Message
from trimtab.errors import redact_passwords
from trimtab.images import Image, map_images
from trimtab.tracking.store import Store
from trimtab.tracking.stored_episodes import StoredEpisode, StoredTurn, by_interest
from trimtab.tracking.thumbnails import Thumbnails
from trimtab.utils.hashing import digest

_TRACES_PER_WRITE = 100
_PREVIEW_CHARACTERS = 200
_NS_PER_MS = 1_000_000


def log_traces(
    store: Store,
    run_id: str,
    episodes: Sequence[StoredEpisode],
    limit: int,
    agents: Container[str] = (),
) -> str:
    """Logs episodes as traces of a run, and returns a message that says how many.

    Logging the same episodes again adds nothing.

    Args:
        store: The connection to MLflow.
        run_id: The run that trained the model.
        episodes: Test and training episodes.
        limit: The setting `tracking.max_traces`.
        agents: The parts that are agents, whose replies go to no environment's `step`. The
            only part of a run that is no mixture is "".
    """
    try:
        _write(store, run_id, by_interest(episodes)[:limit], agents)
    except (MlflowException, NotImplementedError) as error:
        # An older server has no API for spans, and that must not cost the user an evaluation.
        return (
            f"MLflow did not take the traces: {redact_passwords(str(error)):.300} `trimtab "
            "episodes` has the same episodes, and tracking.max_traces: 0 turns traces off."
        )
    if len(episodes) > limit:
        return f"Logged {limit} of {len(episodes)} episodes as MLflow traces (tracking.max_traces)."
    return f"Logged {len(episodes)} episodes as MLflow traces."


def _write(
    store: Store, run_id: str, episodes: Sequence[StoredEpisode], agents: Container[str]
) -> None:
    client, now = TracingClient(store.client.tracking_uri), int(time.time() * 1000)
    experiment = store.client.get_run(run_id).info.experiment_id
    thumbnails = Thumbnails()
    for start in range(0, len(episodes), _TRACES_PER_WRITE):
        batch = {
            f"tr-{digest([run_id, index])}{digest(episode.to_json())}": episode
            for index, episode in enumerate(episodes[start : start + _TRACES_PER_WRITE], start)
        }
        logged = {info.trace_id for info in client.store.batch_get_trace_infos(list(batch))}
        spans: list[Span] = []
        for trace_id, episode in batch.items():
            if trace_id not in logged:
                client.start_trace(_trace_info(trace_id, episode, experiment, run_id, now))
            spans += _spans(trace_id, episode, now, episode.part not in agents, thumbnails)
        client.log_spans(experiment, spans)


def _name(episode: StoredEpisode) -> str:
    return episode.model or f"iteration {episode.iteration}"


def _ends(episode: StoredEpisode) -> tuple[str, str]:
    """Returns the task as the model first saw it, and the last reply."""
    if not episode.opening:
        return episode.task_id, episode.result
    return episode.opening, episode.turns[-1].reply or ""


def _trace_info(
    trace_id: str, episode: StoredEpisode, experiment: str, run_id: str, time_ms: int
) -> TraceInfo:
    values = {"success": episode.success, "reward": episode.reward, "score": episode.score}
    values |= {f"reward/{name}".replace(".", "_"): each for name, each in episode.rewards.items()}
    if episode.advantage is not None:
        values["advantage"] = episode.advantage
    tags = {
        TraceTagKey.TRACE_NAME: _name(episode),
        "model": episode.model,
        "iteration": episode.iteration,
        "task_id": episode.task_id,
        "task_type": episode.task_type,
        "stop_reason": episode.stop_reason,
        "causes": ", ".join(map(str, episode.causes)) or None,
    }
    source, (request, response) = AssessmentSource("CODE", "trimtab"), _ends(episode)
    return TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(experiment),
        request_time=time_ms,
        execution_duration=0,
        state=TraceState.ERROR if episode.error else TraceState.OK,
        request_preview=request[:_PREVIEW_CHARACTERS],
        response_preview=response[:_PREVIEW_CHARACTERS],
        trace_metadata={TraceMetadataKey.SOURCE_RUN: run_id},
        tags={name: str(value) for name, value in tags.items() if value is not None},
        assessments=[
            Feedback(name, value, source=source, trace_id=trace_id)
            for name, value in values.items()
        ],
    )


def _prompts(episode: StoredEpisode, thumbnails: Thumbnails) -> Iterator[list[Message]]:
    """Yields each prompt. A picture is inline where it first appears, and a label after that."""
    seen: set[Image] = set()

    def to_part(image: Image) -> dict[str, Any]:
        url = None if image in seen else thumbnails.get(image, is_copied=True)
        seen.add(image)
        if url:
            return {"type": "image_url", "image_url": {"url": url}}
        return {"type": "text", "text": str(image)}

    return (map_images(prompt, to_part) for prompt in episode.prompts())


def _spans(
    trace_id: str, episode: StoredEpisode, time_ms: int, has_steps: bool, thumbnails: Thumbnails
) -> Iterator[Span]:
    numbers = count(1)

    def span(
        name: str, kind: str, inputs: Any, outputs: Any, fault: str | None, **more: Any
    ) -> Span:
        number = next(numbers)
        attributes = more | {
            SpanAttributeKey.REQUEST_ID: trace_id,
            SpanAttributeKey.SPAN_TYPE: kind,
            SpanAttributeKey.INPUTS: inputs,
            SpanAttributeKey.OUTPUTS: outputs,
        }
        # Episodes are not timed, so a span's time only gives its order.
        at = time_ms * _NS_PER_MS + 1000 * number
        return Span.from_dict(
            {
                "trace_id": trace_id,
                "span_id": f"{number:016x}",
                "parent_span_id": f"{1:016x}" if number > 1 else None,
                "name": name,
                "start_time_unix_nano": at,
                "end_time_unix_nano": at,
                "status": {"code": "ERROR" if fault else "OK"},
                "events": [_exception_event(fault, at)] if fault else [],
                "attributes": {
                    key: json.dumps(value, ensure_ascii=False)
                    for key, value in attributes.items()
                    if value is not None
                },
            }
        )

    yield span(_name(episode), SpanType.AGENT, *_ends(episode), episode.error)
    outcomes = [*(turn.observation for turn in episode.turns[1:]), None]
    prompts = _prompts(episode, thumbnails)
    for turn, prompt, outcome in zip(episode.turns, prompts, outcomes, strict=False):
        reply = {"choices": [{"message": {"role": "assistant", "content": turn.reply}}]}
        asked, answered = ({"messages": prompt}, reply) if prompt else (None, None)
        fault = None if turn.valid else turn.invalid_reason or "The reply is invalid."
        yield span("model", SpanType.CHAT_MODEL, asked, answered, fault, **_attributes(turn))
        for call in turn.calls:
            fault = (call.result or "The tool failed.") if call.failed else None
            yield span(call.name or "tool", SpanType.TOOL, call.arguments, call.result, fault)
        if has_steps and turn.actions and not turn.calls:
            yield span("step", SpanType.TOOL, {"actions": turn.actions}, outcome, None)


def _exception_event(message: str, time_ns: int) -> dict[str, Any]:
    """MLflow's viewer marks a span as failed only if it has such an event."""
    attributes = {"exception.type": "Error", "exception.message": message}
    return {"name": "exception", "time_unix_nano": time_ns, "attributes": attributes}


def _attributes(turn: StoredTurn) -> dict[str, Any]:
    attributes = turn.model_dump(include={"rewards", "advantage", "stop_reason"})
    if turn.prompt_tokens is not None and turn.reply_tokens is not None:
        attributes[SpanAttributeKey.CHAT_USAGE] = {
            "input_tokens": turn.prompt_tokens,
            "output_tokens": turn.reply_tokens,
            "total_tokens": turn.prompt_tokens + turn.reply_tokens,
        }
    return attributes
