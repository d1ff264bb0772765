"""Opens `reports/index.html` in Chromium."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import ROOT, always, lake_task, make_episode, rollouts_for, tagged
from reports import page_of
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Group, StopReason, Task, ToolCall
from trimtab.settings import dump_yaml
from trimtab.tracking import report
from workspaces import STAGES, edit, run_stages

pytestmark = pytest.mark.slow

SCREENS = {"laptop": (1366, 768), "phone": (375, 667)}
OFFLINE = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""
PARCELS = {
    "model": {
        "name": "scratch",
        "scratch": {"layers": 2, "width": 64, "tokens": [write_calls("", [ToolCall("track")])]},
    },
    "env": {"name": f"{ROOT}/tests/parcel_desk.py:ParcelDesk"},
    "prompt": {"thinking": False},
    "rollout": {"max_turns": 3, "max_reply_tokens": 48},
    "tasks": {"train": 48, "validation": 6, "test": 72},
    "collect": {"source": "expert", "attempts": 1},
    "sft": {"engine": "torch", "learning_rate": 5e-3, "epochs": 20, "batch_rows": 8},
    "validate_rollouts": {"groups": 2, "min_contrast": 0},
    "rl": {"engine": "torch", "iterations": 2, "groups": 2, "filter": {"name": "none"}},
    "workers": {"enabled": False},
    "tracking": {"max_traces": 0},
}
HOSTILE = '"></script></pre><img src=x onerror="window.hacked=1">{{ 7*7 }}' + "w" * 300


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE.split())


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page's text. The test fails if the page has an error or asks for another file."""
    problems, context = [], browser.new_context(offline=True)

    def visit(text, screen="laptop"):
        (path := tmp_path / "index.html").write_text(text, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size(dict(zip(("width", "height"), SCREENS[screen], strict=True)))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert not problems


@pytest.fixture(scope="module")
def parcel_pages(tmp_path_factory):
    """Trains an agent, and returns its page before and after three faults are planted in it."""
    folder = tmp_path_factory.mktemp("parcels")
    (folder / "params.yaml").write_text(dump_yaml(PARCELS))
    run_stages(folder, *STAGES)
    healthy = (folder / "reports/index.html").read_text(encoding="utf-8")
    edit(folder, "env", has_faults=True)
    edit(folder, "rollout", max_reply_tokens=12)
    run_stages(folder, "evaluate")
    return healthy, (folder / "reports/index.html").read_text(encoding="utf-8")


def overflows(page):
    return page.evaluate(
        "[document.documentElement, viewer].some((each) => each.scrollWidth > each.clientWidth)"
    )


@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_names_three_planted_faults(visit, parcel_pages, screen):
    healthy, page = (visit(text, screen) for text in parcel_pages)
    faults = ["The tool “track” fails", "Replies are cut off", "never wins tasks of type “abroad”"]
    for fault in faults:
        expect(page.locator("#main-causes").get_by_text(fault)).to_be_in_viewport(ratio=1)
        assert fault not in healthy.inner_text(".overview")
    assert not overflows(page)

    broken_tool = page.locator("#main-causes a", has_text=faults[0])
    broken_tool.click()
    expect(page.locator("#count")).to_have_text(f"{broken_tool.locator('b').inner_text()} episodes")
    page.locator("#list .row").first.click()
    expect(page.locator("#viewer .failed").first).to_contain_text("the carrier's API answered 503")
    page.locator("#viewer summary", has_text="system").first.click()
    expect(page.get_by_text("Help the customer.").first).to_be_visible()
    page.keyboard.press("Escape")
    page.select_option("[name=model]", "training")
    for name in ("cause", "result"):
        page.select_option(f"[name={name}]", "")
    expect(page.locator("#list .row").first).to_contain_text("advantage")


def group(name, won, text="", turns=1, task_type=None):
    episode = make_episode([0] * (turns - 1) + [won])
    said = (
        replace(turn, messages=({"role": "user", "content": f"Task {name}"},), reply=f"{text} {at}")
        for at, turn in enumerate(episode.turns)
    )
    return Group(Task(name, {"type": task_type}), (replace(episode, turns=tuple(said)),))


@pytest.mark.parametrize("screen", SCREENS)
def test_users_text_stays_text_and_fits(visit, screen):
    groups = [group(f"{HOSTILE}{at}", 0, HOSTILE, task_type=HOSTILE) for at in range(3)]
    (episode,) = groups[0].episodes
    cut = replace(episode.turns[0], stop_reason=StopReason.REPLY_LIMIT, rewards={HOSTILE: 0})
    groups[0] = replace(groups[0], episodes=(replace(episode, turns=(cut,), error=HOSTILE),))
    groups.append(group("__proto__", 1))
    page = visit(page_of(groups, groups, HOSTILE), screen)
    page.locator("#main-causes a.task_type").click()
    expect(page.locator("#count")).to_have_text("3 episodes")
    assert not overflows(page)
    page.locator("#list .row").first.click()
    expect(page.locator("#viewer .reply pre").first).to_have_text(f"{HOSTILE} 0")
    assert not overflows(page)
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]


def test_five_thousand_episodes_are_searched_but_not_all_drawn(visit):
    before = [group(f"t{at}", at % 2, f"old-{at}-", turns=4) for at in range(2500)]
    after = [group(f"t{at}", at % 4 != 1, f"new-{at}-", turns=4) for at in range(2500)]
    page = visit(page_of(before, after))
    expect(page.locator("h1")).to_have_text("RL raised success from 50% to 75%.")
    expect(page.locator("header")).to_contain_text("Possible reward hacking")
    expect(page.locator("#changes h3")).to_have_text(["RL fixed 1,250 tasks", "RL broke 625 tasks"])
    assert page.evaluate("[document.querySelectorAll('*').length < 1000, unpacked.length]") == [
        1,
        0,
    ]

    page.locator("#broke .row").first.click()
    expect(page.locator("#viewer article h3")).to_have_text(["Warm start: won", "RL: lost"])
    left, right = (each.bounding_box() for each in page.locator("#viewer article").all())
    assert left["y"] == right["y"]
    page.get_by_role("button", name="Close").click()

    page.locator("#list .more").click()
    expect(page.locator("#list .row")).to_have_count(100)
    page.select_option("[name=model]", "")
    expect(page.locator("#count")).to_have_text("5,001 episodes")
    page.fill("[name=search]", "OLD-2499- 3")
    expect(page.locator("#list .preview")).to_have_text(["Task t2499"])


def test_a_page_says_why_it_lacks_a_transcript(visit, monkeypatch):
    groups = [group("a", 0, "secret")]
    private = visit(page_of(groups, groups, with_text=False))
    monkeypatch.setattr(report, "_MAX_TRANSCRIPT_BYTES", 1)
    full = visit(page_of(groups, groups))
    for page, reason in ((private, "episode_text is false"), (full, "no room")):
        page.click("#list .row")
        expect(page.locator("#viewer")).to_contain_text(reason)
        assert "secret" not in page.content()


def test_a_transcript_shows_its_pictures(visit):
    task = lake_task("P__G O_O_ ____")
    rollouts = rollouts_for({"name": "frozenlake", "view": "image"})
    lost, won = (rollouts.rollout_one(always(tagged(move)), task, 0) for move in ("down", "right"))
    page = visit(page_of([Group(task, (lost,))], [Group(task, (won,))]))
    page.locator("#fixed .row").first.click()
    shown = page.locator("#transcripts img")
    expect(shown).to_have_count(2 + 4)  # Each turn's picture, and each episode's last.
    page.wait_for_function("() => [...document.images].every((each) => each.naturalWidth === 64)")
