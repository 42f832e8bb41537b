import re

import pytest

from conf.reference import reference
from tests.support.docs import broken_commands, broken_links, broken_names, broken_python
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def test_the_table_of_settings_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference(), (
        "run: python -m conf.reference > docs/settings.md"
    )


@pytest.mark.parametrize("check", [broken_python, broken_names, broken_commands])
def test_what_the_docs_show_works(check):
    assert [(page.name, broken) for page in PAGES for broken in check(page.read_text())] == []


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (broken_python, "```python\nfrom flows import launch, lunch\n```"),
        (broken_python, "```python\nlaunch(\n```"),
        (broken_names, "Set `runtime.seed`, or `runtime.sead=1`."),
        (broken_names, "Use `conf.{schema, scheme}`."),
        (broken_names, "Read `context.config`, or `context.settings`."),
        (broken_commands, "Run `python -m flows.lunch`."),
        (broken_commands, "```bash\npython -m flows.plan \\\n  runtime.seed=-1\n```"),
        (broken_commands, "Run `python -m flows.resume RUN_DIR runtime.sead=1`."),
    ],
)
def test_the_checks_find_what_does_not_work(check, text):
    assert len(list(check(text))) == 1


def test_links_lead_somewhere_and_the_readme_names_every_page():
    assert [(page.name, link) for page in PAGES for link in broken_links(page)] == []
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)}" not in readme] == []


def test_the_way_of_a_prompt_names_each_file_once():
    text = (ROOT / "docs" / "architecture.md").read_text()
    files = re.findall(r"\]\(\.\./([^)]+)\)", text[text.index("## From a prompt") : text.index("## Where to add")])
    assert len(set(files)) == len(files) > 20
