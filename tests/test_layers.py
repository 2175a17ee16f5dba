"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import numpyro
import numpyro.distributions as dist

import metabayes_jax as mb
from metabayes_jax.extend import Program, Schema

PACKAGE = Path(mb.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def test_no_layer_uses_anothers_private_names():
    names = {}
    for path, tree in TREES.items():
        names.setdefault(path.parts[0], set()).update(defined(tree))
    for path, tree in TREES.items():
        others = set().union(*names.values()) - names[path.parts[0]]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert not any(private(alias.name) for alias in node.names), path
            elif isinstance(node, ast.Attribute) and private(node.attr):
                assert node.attr not in others, (path, node.attr)


def test_only_its_own_layer_names_a_kind_of_model():
    kinds = {"Regression", "Design", "LinearPredictor", "Function", "Arguments"}
    for path, tree in TREES.items():
        if path.parts[0] not in ("model", "tabular", "distributions", "storage", "__init__.py"):
            assert not kinds & {getattr(node, "id", None) for node in ast.walk(tree)}, path


def test_every_layer_has_tests():
    layers = {path.parts[0] for path in TREES if len(path.parts) > 1}
    assert layers <= {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}


def test_the_examples_of_extension_import_only_public_modules():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    modules = re.findall(r"^(?:from|import) (metabayes_jax\S*)", page, re.MULTILINE)
    assert {*modules} == {"metabayes_jax", "metabayes_jax.extend"}


def test_the_files_that_the_architecture_page_names_exist():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*\.py)`", page)
    assert paths
    assert [p for p in paths if not ((PACKAGE / p).exists() or (PACKAGE.parent / p).exists())] == []


def test_a_program_and_a_schema_have_twelve_public_members_besides_their_options():
    def level(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal())), obs=y)

    for kind, options in (
        (Program(level, {"y": ()}), {"traits"}),
        (Schema, {field.name for field in fields(Schema)}),
    ):
        assert len({name for name in dir(kind) if not name.startswith("_")} - options) <= 12
