"""Brings the files that the pages link to, but that lie outside docs/, into the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]


def on_files(files: Files, config: Any) -> Files:
    """Adds the examples, the changelog and the page for contributors."""
    for path in (*ROOT.glob("examples/*.py"), ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """In the site, they lie beside the pages."""
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
