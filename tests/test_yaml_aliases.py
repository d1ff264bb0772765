import pytest

from trimtab.errors import DataError, SettingsError
from trimtab.settings import check_settings, parse_yaml
from trimtab.tracking.provenance import locked_stages
from trimtab.workspace import Workspace
from trimtab_flows.dvc import stage_graph


def levels(first, form, count, width):
    """Each level names the one before it `width` times."""
    later = (form % ", ".join([f"*a{at}"] * width) for at in range(count))
    return "".join(f"a{at}: &a{at} {text}\n" for at, text in enumerate([first, *later]))


TOO_LARGE = "may add at most 1,000,000 characters"
REFUSED = {
    "lists": (levels("[x]", "[%s]", 10, 10), TOO_LARGE),
    "empty lists": (levels("[]", "[%s]", 10, 10), TOO_LARGE),
    "merges": (levels("{x: 1}", "{<<: [%s]}", 10, 10), TOO_LARGE),
    "keys": (levels("[x]", "{? [%s] : 1}", 10, 10), TOO_LARGE),
    "long text": (levels("x" * 2000, "[%s]", 3, 10), TOO_LARGE),
    "deep": (levels("[x]", "[%s]", 150, 1), "nested at most 100 deep"),
    "endless list": ("a: &a [*a]", "alias of itself"),
    "endless section": ("a: &a {b: {c: *a}}", "alias of itself"),
}


@pytest.mark.parametrize("kind", ["safe", "rt"])
@pytest.mark.parametrize("case", REFUSED)
def test_aliases_past_a_limit_are_refused_with_their_line(case, kind):
    text, message = REFUSED[case]
    with pytest.raises(SettingsError, match=rf"^mine.yaml, line \d+: .*{message}"):
        parse_yaml(text, "mine.yaml", kind)


def test_the_files_of_dvc_have_the_same_limit(tmp_path):
    for name in ("dvc.yaml", "dvc.lock"):
        (tmp_path / name).write_text(REFUSED["lists"][0])
    with pytest.raises(SettingsError, match=TOO_LARGE):
        stage_graph(Workspace(tmp_path))
    with pytest.raises(DataError, match=r"dvc\.lock"):
        locked_stages(tmp_path)


def test_ordinary_aliases_and_merges_work():
    found = parse_yaml("sft: &both {lora: &lora {rank: 4}}\nrl: {<<: *both, x: *lora}", "a")
    assert found["rl"] == {"lora": {"rank": 4}, "x": {"rank": 4}}


def test_a_large_value_within_the_limit_is_quoted_in_part():
    params = {"model": {"name": "scratch"}, "env": {"name": "frozenlake"}}
    with pytest.raises(SettingsError, match="seed should be") as refusal:
        check_settings(params | {"seed": parse_yaml(levels("[x]", "[%s]", 4, 10), "a")}, "a")
    assert len(str(refusal.value)) < 300
