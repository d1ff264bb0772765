import re
import shlex
import subprocess
import sys

import pytest

from helpers import ROOT
from trimtab_flows.cli.parser import build_parser

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_what_make_docs_writes():
    written = subprocess.check_output([sys.executable, ROOT / "docs/settings.py"], encoding="utf-8")
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == written
    assert "|  |" not in written, "a setting has no docstring"


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_command_in_the_docs_is_one_that_trimtab_takes():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    blocks = "".join(re.findall("```sh\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"(?:^|&& )trimtab ([^#&\n]*)", blocks, re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        build_parser().parse_args(shlex.split(command))


def test_the_help_loads_no_heavy_library():
    probe = "import sys, trimtab_flows.cli.parser as cli; cli.build_parser(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())
    assert not loaded & {"dvc", "httpx", "mlflow", "numpy", "pandas", "prefect", "torch"}
