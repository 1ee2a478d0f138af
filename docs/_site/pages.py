"""A MkDocs hook that lays the site out like the repository, so that a relative link works in both.

The site has the README, everything in docs/, and whatever those link to. A linked source file or folder
gets a page of its own.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
BESIDE_DOCS = ["examples/README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PICTURES = (".svg", ".png", ".jpg")
LINK = re.compile(r"(?<=\]\()[^)#\s:]+(?=[)#])")


def address(path: str) -> str:
    """Where a file or folder of the repository is in the site."""
    return path if path.endswith((".md", *PICTURES)) else f"{path.rstrip('/')}.md"


def markdown_of(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n".replace("_", r"\_")
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if each.suffix in (".py", ".md"))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    return f"{title}````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}\n````\n"


def add(path: str, files: Files, config: MkDocsConfig) -> None:
    """Add what is at `path` in the repository, and all that it links to."""
    if files.get_file_from_path(address(path)) is not None:
        return
    linked = []

    def follow(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        if not (ROOT / target).exists():
            return link[0]  # MkDocs reports it
        linked.append(target)
        return address(link[0])

    if path.endswith(PICTURES):
        files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
        return
    text = markdown_of(ROOT / path)
    if path.endswith(".md") or (ROOT / path).is_dir():
        text = LINK.sub(follow, text)
    files.append(File.generated(config, address(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    for target in linked:
        add(target, files, config)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    in_docs = [file for file in files if file.src_dir == config.docs_dir]
    for file in in_docs:
        files.remove(file)
    pages = [f"docs/{file.src_uri}" for file in in_docs if file.is_documentation_page()] + BESIDE_DOCS
    for path in ["README.md", *pages]:
        add(path, files, config)
    # The README's table of pages gives the order. Pages that it lacks come last.
    readme = markdown_of(ROOT / "README.md")
    pages.sort(key=lambda page: readme.rfind(f"]({page})") if f"]({page})" in readme else len(readme))
    config.nav = [{"Home": "README.md"}, {"Manual": pages}]
    return files
