import threading

import pytest

from servers import completion, free_port, serving
from trimtab.errors import EpisodeError, SettingsError, TrimtabError
from trimtab.settings import check_settings
from trimtab.utils.http import ChatClient, Client
from trimtab.utils.settings import Endpoint

KEY = "sk-very-secret"


def client_of(url, **settings):
    return Client("teacher", Endpoint(url=url, **settings))


def test_retries_back_off_and_honour_retry_after(monkeypatch):
    waits, answers = [], iter([(429, {}, {"Retry-After": "7"}), (503, {}), (500, {}), {"ok": 1}])
    monkeypatch.setattr("tenacity.nap.time.sleep", waits.append)
    with serving(lambda _: next(answers)) as server:
        assert client_of(server.url).post("/", {}) == {"ok": 1}
    assert waits == pytest.approx([7, 1, 2], abs=0.3)


@pytest.mark.parametrize(
    ("status", "kind", "tries"),
    [
        (500, EpisodeError, 2),
        (400, EpisodeError, 1),
        (401, SettingsError, 1),
        (200, EpisodeError, 1),
    ],
)
def test_a_failure_is_named_without_the_key(monkeypatch, status, kind, tries):
    monkeypatch.setenv("THE_KEY", f"{KEY}\n")
    with serving(lambda request: (status, request.headers["Authorization"].encode())) as server:
        with pytest.raises(kind, match=f"endpoints.teacher answered {status}") as raised:
            client_of(server.url, api_key_env="THE_KEY", retries=1).post("/", {})
        assert [each.headers["Authorization"] for each in server.requests] == [
            f"Bearer {KEY}"
        ] * tries
    assert KEY not in str(raised.value)


def test_an_unreachable_server_fails_only_the_episode():
    with pytest.raises(EpisodeError, match="did not answer"):
        client_of(f"http://127.0.0.1:{free_port()}", retries=0).post("/", {})


@pytest.mark.parametrize(
    "given",
    [
        {"url": "http://127.0.0.1", "api_key_env": KEY},
        {"url": "http://127.0.0.1", "api_key": KEY},
        {"url": f"http://me:{KEY}@127.0.0.1"},
        {"url": f"http://127.0.0.1?key={KEY}"},
        KEY,
    ],
)
def test_a_key_in_the_settings_is_refused_and_not_repeated(given):
    params = {"model": {"name": "scratch"}, "env": {"name": "bandit"}, "endpoints": {"a": given}}
    with pytest.raises(SettingsError, match=r"endpoints.a") as raised:
        check_settings(params, "params.yaml")
    assert KEY not in str(raised.value)


def test_calls_in_flight_reach_the_concurrency_limit_and_never_exceed_it():
    barrier, slots = threading.Barrier(3, timeout=20), threading.Semaphore(3)

    def answer(request):
        if not slots.acquire(blocking=False):
            return 400, {}
        barrier.wait()
        slots.release()
        return request.body

    with serving(answer) as server:
        client = client_of(server.url, concurrency=3)
        assert client.map(lambda n: client.post("/", {"n": n})["n"], range(12)) == [*range(12)]


def test_max_calls_stops_new_calls_and_does_not_count_cached_responses():
    with serving(lambda request: completion(str(request.body["seed"]))) as server:
        chat = ChatClient(client_of(server.url, max_calls=2), "model")
        assert [chat.ask([], lambda a: a.text, seed=n) for n in (1, 2, 1, 2)] == list("1212")
        with pytest.raises(TrimtabError, match="all 2 calls"):
            chat.ask([], str, seed=3)
        assert len(server.requests) == 2
