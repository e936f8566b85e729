import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readmes_snippet_runs_as_pasted(run_script, tmp_path):
    (snippet,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    output, _ = run_script(snippet, cwd=tmp_path).finish()
    assert output.splitlines() == ["(500, 32, 32, 3) (500,)"] * 2


def test_nothing_installs_us_by_name():
    """We are on no index, and the name there could be a stranger's."""
    for path in [*PAGES, *(ROOT / "h5prefetch").rglob("*.py")]:
        assert not re.search(r"pip install '?h5prefetch(?!\S* @)", path.read_text()), path
