"""The docs' examples run, their links lead somewhere, and the public names are the listed ones."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "benchmarks/README.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PACKAGES = ["datapipes", "reading_service", "dataloader2"]
NAMES = (ROOT / "test/public_names.txt").read_text().split()
PUBLIC = sorted({name.rpartition(".")[0] for name in NAMES})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "docs_page"}
    for block in BLOCK.finditer(text):
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # so that errors show the page's line
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names_are_the_listed_ones_and_have_docstrings(module):
    if module == "dataloader2.transformers":
        pytest.importorskip("transformers", reason="make test-transformers runs it")
    loaded = importlib.import_module(module)
    listed = {name for parent, _, name in (each.rpartition(".") for each in NAMES) if parent == module}
    assert set(loaded.__all__) == listed
    values = {name: getattr(loaded, name) for name in loaded.__all__}
    ours = {
        name: value for name, value in values.items() if inspect.isclass(value) or inspect.isfunction(value)
    }
    assert [
        name
        for name, value in ours.items()
        if value.__module__.split(".")[0] in PACKAGES and not value.__doc__
    ] == []
