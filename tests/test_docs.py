import re
from pathlib import Path

import pytest
from conftest import REAL_MODEL

import inf_llm
from inf_llm.settings.config import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(page))
    exec(compile(code, str(page), "exec"), {})
    assert REAL_MODEL in code
    out = capsys.readouterr().out
    assert len(out.splitlines()) >= len(re.findall(r"^print\(", code, re.MULTILINE)) > 0
    if page.name == "README.md":
        assert re.search(r"Answer:[^\n]*Pdb.*Source:.*prompt is.{1,4}\(Pdb\)", out, re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_and_setting_is_documented():
    for names, page in ((inf_llm.__all__, "api.md"), (SETTINGS, "settings.md")):
        assert [name for name in names if name not in (ROOT / "docs" / page).read_text()] == []
    assert all(callable(getattr(inf_llm, name)) for name in inf_llm.__all__)
