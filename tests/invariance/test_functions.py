"""The way that a NumPyro function is written does not change its answer, under any method."""

from dataclasses import replace
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from invariance.cases import NOISE, assert_same, parts, predictions, table
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam

import metabayes_jax as mb

TOLERANCE = 0.03
LIKELIHOODS = {
    "normal": lambda predictor: dist.Normal(predictor, NOISE),
    "poisson": lambda predictor: dist.Poisson(8 * jnp.exp(predictor)),
    "bernoulli": lambda predictor: dist.Bernoulli(logits=2 * predictor),
}
METHODS = {"Conjugate": mb.Conjugate(), "Laplace": mb.Laplace(), "Variational": mb.Variational()}
METHODS |= {"Grid": mb.Grid()}


def cases(methods, forms, quick=()):
    found = [
        pytest.param(m, f, form, marks=() if (m, f, form) in quick else pytest.mark.slow)
        for m in methods
        for f in LIKELIHOODS
        for form in forms
        if (f == "normal") == (m == "Conjugate") or (m in ("Laplace", "Grid") and f == "normal")
    ]
    return pytest.mark.parametrize(("method", "family", "form"), found)


def hierarchies(family, sampled):
    """Forms of one model, in which the tasks' levels have a shared mean and SD."""

    def shared():
        if sampled:
            return numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample(
                "tau", dist.HalfNormal(1)
            )
        positive = dist.constraints.positive
        return numpyro.param("mu", 0.0), numpyro.param("tau", 1.0, constraint=positive)

    def centred(y=None, offset=0.0):
        level = numpyro.sample("level", dist.Normal(*shared()))
        numpyro.sample("y", LIKELIHOODS[family](level + offset), obs=y)

    def by_hand(y=None, offset=0.0):
        mu, tau = shared()
        level = mu + tau * numpyro.sample("z", dist.Normal(0, 1))
        numpyro.sample("y", LIKELIHOODS[family](level + offset), obs=y)

    def with_a_spare_site(y=None, offset=0.0):
        centred(y, offset + numpyro.sample("spare", dist.Normal(0, 1)))

    config = {"level": LocScaleReparam(0)}
    return {
        "centred": centred,
        "non-centred": by_hand,
        "reparam": handlers.reparam(centred, config=config),
        "decorator": handlers.reparam(config=config)(centred),
        "condition": handlers.condition(with_a_spare_site, {"spare": 0.0}),
    }


@cache
def of_hierarchy(method, family, form):
    rows = table(family).assign(offset=lambda rows: 0.3 * rows.x + 0.2 * rows.u)
    model = hierarchies(family, sampled := method == "Laplace")[form]
    if sampled:
        return predictions(model, *parts(rows), method=METHODS[method], shared=["mu", "tau"])
    # The other methods take no shared sites. Params have no written prior, so forms are the same
    # model only under maximum likelihood.
    return predictions(model, *parts(rows), method=replace(METHODS[method], calibrate=False))


@cases(
    ("Conjugate", "Laplace", "Variational"),
    ("non-centred", "reparam", "decorator", "condition"),
)
def test_the_forms_of_a_hierarchy(method, family, form):
    found, expected = (of_hierarchy(method, family, name) for name in (form, "centred"))
    assert_same(found, expected, TOLERANCE)


@cache
def of_line(method, family, form):
    """A level by task and a shared slope, with priors that are vague in every form."""

    def line(u, y=None):
        scale = 100.0 if form == "unit of the latent" else 1.0
        level = numpyro.sample("level", dist.Normal(0, 1000 * scale)) / scale
        numpyro.sample("y", LIKELIHOODS[family](level + numpyro.param("slope", 0.0) * u), obs=y)

    origin, unit = {"origin": (2010, 1), "unit": (0, 1000)}.get(form, (0, 1))
    rows = table(family).assign(u=lambda rows: origin + unit * rows.u)
    rows = rows.iloc[np.random.default_rng(0).permutation(len(rows))] if form == "order" else rows
    return predictions(line, *parts(rows), method=METHODS[method])


@cases(
    METHODS,
    ("origin", "unit", "order", "unit of the latent"),
    {("Conjugate", "normal", "origin"), ("Conjugate", "normal", "unit")},
)
def test_the_forms_of_a_line(method, family, form):
    found, expected = (of_line(method, family, name) for name in (form, "plain"))
    assert_same(found, expected, TOLERANCE)
