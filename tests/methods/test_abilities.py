"""The table of what each method can do, against its refusals and the docs; and the protocol's size.

Run this file to write the table into the docs again.
"""

import ast
import dataclasses
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.methods.abilities import TABLE, VARIANTS, Ability

PACKAGE = Path(mb.__file__).parent
PAGE = PACKAGE.parent / "docs" / "methods.md"
SECTION = re.compile(r"(?<=<!-- abilities -->\n).*(?=<!-- end of abilities -->)", re.DOTALL)
METHODS = {
    name: kind
    for module in (mb, mb.baselines)
    for name in module.__all__
    if isinstance(kind := getattr(module, name), type) and issubclass(kind, mb.Method)
}
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"task": np.arange(24) // 6, "t": np.arange(24) % 6, "y": RANDOM.random(24)})
ROWS["size"] = ROWS["task"] + 1.0


def level(y=None):
    spread = numpyro.sample("spread", dist.LogNormal())
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal()), spread), obs=y)


def switch(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("on", dist.Bernoulli(0.5))), obs=y)


def lagged(y):
    earlier = jnp.pad(y, (1, 0))[:-1]
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * earlier), obs=y)


# A model and options of `fit` that need each ability.
NEEDS = {
    Ability.PLAIN: (level, {}),
    Ability.TERMS: (mb.Regression("y", family="student_t"), {"time": "t"}),
    Ability.DISCRETE: (switch, {}),
    Ability.SERIES: (lagged, {"time": "t"}),
    Ability.WEIGHTS: (mb.Regression("y", weights="size"), {}),
    Ability.ATTRIBUTES: (level, {"attributes": ["size"]}),
    Ability.SHARED: (level, {"shared": ["spread"]}),
    Ability.FIXED: (level, {"fixed": ["spread"]}),
}


@pytest.mark.parametrize("ability", NEEDS, ids=lambda ability: ability.name)
def test_a_method_is_refused_what_its_row_lacks_and_the_error_names_the_others(ability):
    model, options = NEEDS[ability]
    able = [name for name, row in TABLE.items() if ability in row.can]
    unable = [name for name in TABLE if name not in able]
    assert able and unable
    for name in unable:
        with pytest.raises(mb.ModelError, match=f"^{name} cannot") as caught:
            mb.fit(model, ROWS, method=METHODS[name](), **options)
        # A method that takes no function at all is refused for that.
        if Ability.PLAIN in TABLE[name].can or ability is Ability.PLAIN:
            assert ability.value in str(caught.value)
            assert f"These can: {', '.join(able)}." in str(caught.value)


@pytest.mark.parametrize(
    ("method", "option"),
    [(mb.Conjugate(components=2), "components="), (mb.Laplace(quadrature=3), "quadrature=")],
)
def test_an_option_that_time_would_lose_is_named(method, option):
    with pytest.raises(mb.ModelError, match=option):
        mb.fit(mb.Regression("y"), ROWS, time="t", method=method)


def test_too_many_latents_are_refused():
    def wide(y=None):
        total = numpyro.sample("w", dist.Normal().expand([129])).sum()
        numpyro.sample("y", dist.Normal(total), obs=y)

    with pytest.raises(mb.ModelError, match="129 latents; Laplace takes 128"):
        mb.fit(wide, ROWS, method=mb.Laplace())


def test_a_method_without_a_prior_refuses_what_needs_one():
    prior = mb.fit(level, ROWS, method=mb.baselines.MAML(rate=0.1), steps=0)
    with pytest.raises(mb.ModelError, match="MAML cannot give the evidence"):
        prior.log_evidence(ROWS)
    with pytest.raises(mb.ModelError, match="MAML cannot put its prior in a NumPyro model"):
        prior.numpyro_model()


def test_every_method_has_a_row():
    for kind in METHODS.values():
        assert kind is mb.Method or kind().abilities in TABLE.values(), kind


def markdown():
    """The table as docs/methods.md shows it."""
    rows = [["The method can", *(f"`{name}`" for name in TABLE)], ["---"] + [":-:"] * len(TABLE)]
    for ability in Ability:
        rows.append([ability.value, *("yes" * (ability in row.can) for row in TABLE.values())])
    limits = (str(row.max_latents or "") for row in TABLE.values())
    rows.append(["take no more latents than", *limits])
    lines = [f"| {' | '.join(row)} |" for row in rows] + [""]
    for name, row in VARIANTS.items():
        lost = TABLE[name.split()[0]].can - row.can
        phrases = (f"cannot {ability.value}" for ability in Ability if ability in lost)
        lines.append(f"- {name} {'. It '.join(phrases)}.")
    return "\n".join(lines)


def test_the_docs_show_the_table():
    assert SECTION.search(PAGE.read_text()).group().strip() == markdown()


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_few_public_members_besides_its_options(name):
    kind = METHODS[name]
    options = {field.name for field in dataclasses.fields(kind)}
    members = {member for member in dir(kind) if not member.startswith("_")} - options
    assert {"fit", "infer", "atoms"} <= members and len(members) <= 12


def test_predictive_names_no_method_and_imports_no_family():
    for path in (PACKAGE / "predictive").glob("*.py"):
        text = path.read_text()
        assert not {*re.findall(r"\w+", text)} & {*METHODS} - {"Method"}, path
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("methods."):
                module = node.module.removeprefix("methods.")
                assert module in ("abilities", "base", "population", "predictor", "results"), path


if __name__ == "__main__":
    PAGE.write_text(SECTION.sub(f"\n{markdown()}\n\n", PAGE.read_text()))
