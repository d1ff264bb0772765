import pytest

from servers import free_port, serving
from trimtab.tracking.webhook import VARIABLE, announce


def test_an_event_is_sent_again_until_it_is_taken(monkeypatch):
    with serving(lambda _: (200 if len(server.requests) > 1 else 503, {})) as server:
        monkeypatch.setenv(VARIABLE, server.url)
        announce("promotion", "agent", "Version 2 is champion.", version="2")
    assert [request.body for request in server.requests] == 2 * [
        {
            "format_version": 1,
            "event": "promotion",
            "model": "agent",
            "version": "2",
            "text": "agent: Version 2 is champion.",
        }
    ]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/secret", "secret", "http://[secret"])
def test_a_broken_webhook_stops_nothing_and_its_address_is_not_shown(monkeypatch, capsys, url):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv(VARIABLE, url.format(free_port()))
    announce("failure", "agent", "It broke.")
    said = capsys.readouterr().err
    assert "missed a failure event" in said
    assert "secret" not in said
