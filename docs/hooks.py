"""MkDocs hooks: add the README and the changelog as pages, and typeset the maths."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "changelog.md")):
        text = (ROOT / source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_content(content: str, page: Page, **_: object) -> str:
    """Browsers draw MathML themselves, so the site needs no script from the network."""

    def typeset(match: re.Match[str]) -> str:
        display = "block" if match[1] == "div" else "inline"
        mathml = convert(html.unescape(match[2]), display=display)
        if "\\" in mathml:
            get_plugin_logger("maths").warning(f"{page.file.src_uri}: cannot typeset {match[2]}")
        return mathml

    return FORMULA.sub(typeset, content)
