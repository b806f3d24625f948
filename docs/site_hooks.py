"""Lets MkDocs build pages that are written to be read in the repository, where they link to files outside docs/.

The README becomes the site's first page, and each source file that a page links to becomes a page of its own.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_DOCS = Path(__file__).parent
_ROOT = _DOCS.parent
_TOP_PAGES = {_ROOT / "README.md": "index.md", _ROOT / "CONTRIBUTING.md": "contributing.md"}
_LINKED_FILE = re.compile(r"(?<=\]\()(?!http)[^)#]+")


def on_files(files: Files, config: Any) -> Files:
    for page in (*_TOP_PAGES, *_DOCS.glob("*.md")):
        _add_page(files, config, page, _with_site_links(page))
        for link in _LINKED_FILE.findall(page.read_text("utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file() and _site_path(target).startswith("source/"):
                _add_page(files, config, target, _listing(target))
    return files


def _add_page(files: Files, config: Any, path: Path, markdown: str) -> None:
    if earlier := files.get_file_from_path(_site_path(path)):
        files.remove(earlier)
    files.append(File.generated(config, _site_path(path), content=markdown))


def _site_path(path: Path) -> str:
    if path.is_relative_to(_DOCS):
        return os.path.relpath(path, _DOCS)
    return _TOP_PAGES.get(path) or f"source/{path.relative_to(_ROOT)}.md"


def _with_site_links(page: Path) -> str:
    return _LINKED_FILE.sub(lambda link: _site_path((page.parent / link[0]).resolve()), page.read_text("utf-8"))


def _listing(source: Path) -> str:
    if source.suffix == ".md":
        return source.read_text("utf-8")
    return f"# `{source.relative_to(_ROOT)}`\n\n````{source.suffix[1:]}\n{source.read_text('utf-8')}````\n"
