import re

from conf.reference import reference
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_table_of_settings_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference(), (
        "run: python -m conf.reference > docs/settings.md"
    )


def test_links_lead_somewhere_and_the_readme_names_every_page():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link for page, link in links if page == PAGES[0]}


def test_the_way_of_a_prompt_names_each_file_once():
    text = (ROOT / "docs" / "architecture.md").read_text()
    files = re.findall(r"\]\(\.\./([^)]+)\)", text[text.index("## From a prompt") : text.index("## Where to add")])
    assert len(set(files)) == len(files) > 20
