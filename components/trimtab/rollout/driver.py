"""Runs the scripts of many episodes to their end, between an actor and a host."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from trimtab.episodes import Episode
from trimtab.rollout.actor import Actor, Cue, Response
from trimtab.rollout.hosts import Host
from trimtab.rollout.script import Script

_POLL_SECONDS = 0.005


class Driver:
    """An actor answers all cues as one batch, leaving behind only episodes whose environment is
    slow. One with a `concurrency` is asked for each reply alone, so no episode waits for another.
    """

    def __init__(self, host: Host, actor: Actor, scripts: dict[int, Script]) -> None:
        self._host, self._actor, self._scripts = host, actor, scripts
        self._live: set[int] = set()
        self._cues: dict[int, Cue] = {}
        self._asked: dict[Future[Sequence[Response]], int] = {}
        concurrency = getattr(actor, "concurrency", None)
        self._pool = ThreadPoolExecutor(concurrency) if concurrency else None

    def run(self) -> Iterator[tuple[int, Episode]]:
        waiting = deque(self._scripts)
        while waiting or self._live:
            while waiting and len(self._live) < self._host.capacity:
                self._live.add(waiting[0])
                self._resume(waiting.popleft(), None)
            answers = self._first_answers(self._pool) if self._pool else self._next_batch()
            for place, answer in answers.items():
                if episode := self._resume(place, answer):
                    yield place, episode

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for place in self._live:
            self._host.release(place)

    def _next_batch(self) -> dict[int, Any]:
        if answers := self._host.collect(can_go_on=bool(self._cues)):
            return answers
        places = sorted(self._cues)
        replies = self._actor([self._cues.pop(place) for place in places])
        return dict(zip(places, replies, strict=True))

    def _first_answers(self, pool: ThreadPoolExecutor) -> dict[int, Any]:
        for place in sorted(self._cues):
            self._asked[pool.submit(self._actor, [self._cues.pop(place)])] = place
        if not self._asked:
            return self._host.collect(can_go_on=False)
        answers = self._host.poll()
        is_host_busy = len(self._live) > len(self._asked)
        patience = 0 if answers else _POLL_SECONDS if is_host_busy else None
        done = wait(self._asked, patience, FIRST_COMPLETED).done
        return answers | {self._asked.pop(asked): asked.result()[0] for asked in done}

    def _resume(self, place: int, answer: Any) -> Episode | None:
        script = self._scripts[place]
        try:
            wanted = script.throw(answer) if isinstance(answer, Exception) else script.send(answer)
        except StopIteration as end:
            self._live.remove(place)
            self._host.release(place)
            episode: Episode = end.value
            return episode
        if isinstance(wanted, Cue):
            self._cues[place] = wanted
        else:
            self._host.submit(place, wanted)
        return None
