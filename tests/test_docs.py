"""The examples in the docs and the docstrings run, and no public name lacks one."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import metabayes_jax as mb
from metabayes_jax.evaluation import Evaluation

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = [pytest.mark.slow, pytest.mark.ci]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FITS = re.compile(r">>> .*mb\.(fit|evaluate)\(")


def name(page):
    return str(page.relative_to(ROOT))


def run(page):
    namespace = {"__name__": "example"}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, name(page), "exec"), namespace)
    return namespace


def public_objects():
    """Every exported function and class, and the members of those that users are handed."""
    found = {"Evaluation": Evaluation}
    for module in (mb, mb.baselines, mb.kernels, mb.plots):
        prefix = module.__name__.replace("metabayes_jax", "mb")
        found |= {f"{prefix}.{key}": getattr(module, key) for key in module.__all__}
    for owner in (mb.Prior, mb.Posterior, mb.Tasks, Evaluation):
        for base in owner.__mro__:
            if base.__module__.startswith("metabayes_jax"):
                for key in vars(base):
                    member = getattr(base, key)
                    is_code = inspect.isroutine(member) or isinstance(member, property)
                    if is_code and not key.startswith("_"):
                        found[f"{base.__name__}.{key}"] = member
    return {key: value for key, value in found.items() if not inspect.ismodule(value)}


PUBLIC = public_objects()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if name(page) == "README.md" else LONG)
        for page in PAGES
        if EXAMPLE.search(page.read_text())
    ],
    ids=name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run(page)) > 2


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", EXAMPLE.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("key", PUBLIC)
def test_public_name_is_documented(key):
    text = PUBLIC[key].__doc__
    assert text
    if not isinstance(PUBLIC[key], property):
        assert ">>> " in text
        assert inspect.isclass(PUBLIC[key]) or re.search(r"\b[Rr]eturns?\b", text)


def test_reference_lists_every_export():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(mb.__all__) <= set(re.findall(r"^::: metabayes_jax\.(\w+)", pages, re.MULTILINE))


@pytest.fixture(scope="module")
def shared_names():
    """The table and the fitted prior that the API reference sets up for the docstrings."""
    return run(ROOT / "docs" / "api" / "index.md")


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(key, marks=LONG if FITS.search(value.__doc__) else [])
        for key, value in PUBLIC.items()
        if ">>> " in (value.__doc__ or "")
    ],
)
def test_docstring_example(key, shared_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(PUBLIC[key].__doc__, shared_names, key, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    with np.printoptions(precision=4):  # float32 rounds differently on each processor
        failed, attempted = runner.run(test)
    assert attempted and not failed
