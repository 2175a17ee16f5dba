"""Whatever a model says is honoured or refused, and no model gets another's compiled code."""

import concurrent.futures
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import autoguide
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.model.program import Program
from metabayes_jax.model.structure import linear_structure, roughness

ROWS = pd.DataFrame({"task": [0, 0, 1], "x": [1.0, -1.0, 1.0], "y": [0.5, 2.0, 1.5]})
GRID = mb.Grid({"a": np.linspace(-8, 8, 321)}, steps=0)


def latent():
    return numpyro.sample("a", dist.Normal(0.0, 1.0))


def plain(x, y=None):
    numpyro.sample("y", dist.Normal(latent(), 1.0), obs=y)


def scaled_latent(x, y=None):
    with handlers.scale(scale=100.0):
        a = latent()
    numpyro.sample("y", dist.Normal(a, 1.0), obs=y)


def dropout(x, y=None):
    kept = jax.random.bernoulli(numpyro.prng_key(), 0.5)
    numpyro.sample("y", dist.Normal(latent() * kept), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled_latent, "'a' is under handlers.scale"),
        (dropout, "'y' depends on random numbers"),
    ],
)
@pytest.mark.parametrize("method", [mb.Laplace(), mb.Variational(), mb.Grid()], ids=type)
def test_what_a_fit_would_ignore_is_refused(model, message, method):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(model, ROWS, method=method)


@pytest.mark.parametrize("guide", [autoguide.AutoDelta, autoguide.AutoLaplaceApproximation])
def test_a_guide_that_is_a_point_is_refused(guide):
    with pytest.raises(mb.ModelError, match="single point"):
        mb.fit(plain, ROWS, method=mb.Variational(guide=guide), steps=0)


def test_an_angle_as_a_latent_is_warned_of():
    def model(y=None):
        numpyro.sample("y", dist.VonMises(numpyro.sample("a", dist.VonMises(0.0, 0.1)), 9), obs=y)

    with pytest.warns(mb.MetaBayesWarning, match="'a' is an angle"):
        mb.fit(model, ROWS, steps=0)


def scaled(x, y=None):
    a = latent()
    with handlers.scale(scale=3.0):
        numpyro.sample("y", dist.Normal(a, 1.0), obs=y)


def masked(x, y=None):
    a = latent()
    with handlers.mask(mask=x > 0):
        numpyro.sample("y", dist.Normal(a, 1.0), obs=y)


def with_factor(x, y=None):
    a = latent()
    numpyro.sample("y", dist.Normal(a, 1.0), obs=y)
    numpyro.factor("twice", dist.Normal(a, 1.0).log_prob(y))


@pytest.mark.parametrize(("model", "weights"), [(scaled, 3), (masked, [1, 0]), (with_factor, 2)])
def test_scale_mask_and_factor_weigh_the_rows(model, weights):
    prior, weights = mb.fit(model, ROWS, method=GRID), np.broadcast_to(weights, 2)
    found = prior.adapt(ROWS[:2]).summary().iloc[0]
    assert found["mean"] == pytest.approx(weights @ ROWS.y[:2] / (1 + weights.sum()), abs=1e-4)
    assert found["sd"] == pytest.approx((1 + weights.sum()) ** -0.5, abs=1e-4)
    if model is with_factor:
        with pytest.raises(mb.ModelError, match="Factor 'twice'"):
            prior.predict(ROWS)
    else:
        alone = ROWS.assign(task=range(3))
        found = prior.predict(alone, level=None).log_prob
        np.testing.assert_allclose(found, prior.log_evidence(alone), atol=1e-6)


def running_total(x, y=None):
    numpyro.sample("y", dist.Normal(latent() * jnp.cumsum(x), 1.0), obs=y)


def test_coupled_rows_are_refused_wherever_they_first_show():
    rows = pd.DataFrame({"task": np.repeat(np.arange(30), 30), "x": 0.0, "y": 1.0})
    rare = rows.assign(x=1.0 * (rows.index == 860))
    with pytest.raises(mb.ModelError, match="other rows"):
        mb.fit(running_total, rare, steps=0)
    with pytest.raises(mb.ModelError, match="other rows"):
        mb.fit(running_total, rows, steps=0).adapt(rare)


def bounded(top):
    def model(y=None):
        noise = numpyro.param("noise", 0.1, constraint=dist.constraints.interval(0.0, top))
        numpyro.sample("y", dist.Normal(latent(), noise), obs=y)

    return model


def own_density(power):
    class Own(dist.Normal):
        def log_prob(self, value):
            return -(jnp.abs(value - self.loc) ** power)

    return lambda y=None: numpyro.sample("y", Own(latent()), obs=y)


def own_mean(shift):
    class Own(dist.Normal):
        mean = property(lambda self: self.loc + shift)

    return lambda y=None: numpyro.sample("y", Own(latent()), obs=y)


def own_gradient(slope):
    same = jax.custom_jvp(lambda a: a)
    same.defjvps(lambda tangent, *_: slope * tangent)
    return lambda y=None: numpyro.sample("y", dist.Normal(same(latent())), obs=y)


def calls_numpy(factor):
    return lambda y=None: numpyro.sample(
        "y", dist.Normal(latent() + jax.pure_callback(lambda: factor, jnp.zeros(()))), obs=y
    )


def test_models_that_differ_only_in_a_callback_are_told_apart():
    assert Program(calls_numpy(1.0), {"y": ()}) != Program(calls_numpy(2.0), {"y": ()})


def weighted(weight):
    def model(y=None):
        a = latent()
        with handlers.scale(scale=weight):
            numpyro.sample("y", dist.Normal(a), obs=y)

    return model


def truncated(low):
    return lambda y=None: numpyro.sample("y", dist.TruncatedNormal(latent(), low=-low), obs=y)


@pytest.mark.parametrize(
    "make", [bounded, own_density, own_mean, own_gradient, weighted, truncated]
)
def test_models_share_compiled_code_only_if_they_compute_the_same(make):
    first, again, other = (Program(make(value), {"y": ()}) for value in (2.0, 2.0, 3.0))
    assert first == again and first != other


def test_a_global_that_changed_after_the_fit_is_noticed():
    settings = {"noise": 1.25}

    def model(y=None):
        numpyro.sample("y", dist.Normal(latent(), settings["noise"]), obs=y)

    prior = mb.fit(model, ROWS, steps=0)
    settings["noise"] = 9.0
    with pytest.raises(mb.ModelError, match="has changed"):
        prior.predict(ROWS)


@pytest.mark.parametrize(
    ("link", "smooth"),
    [
        (jax.scipy.stats.norm.cdf, True),
        (jax.nn.sigmoid, True),
        (lambda t: jax.nn.sigmoid(jax.nn.elu(t) + jax.nn.softplus(t)), True),
        (lambda t: jax.nn.sigmoid(jax.scipy.special.ndtri(jax.nn.sigmoid(t))), True),
        (lambda t: jax.scipy.special.beta(1 + t**2, 2.0), True),
        (lambda t: jax.scipy.stats.norm.cdf(t * (t > 1)), False),
        (lambda t: 0.1 + (t > 0) / 2, False),
    ],
)
def test_special_functions_are_not_taken_for_steps(link, smooth):
    def model(x, y=None):
        numpyro.sample("y", dist.Bernoulli(link(latent() + x)), obs=y)

    assert (roughness(Program(model, {"x": (), "y": ()}, ["y"])) is None) == smooth


@pytest.mark.parametrize(
    ("handler", "site"),
    [
        (handlers.scale(scale=2.0), "y"),
        (handlers.mask(mask=np.array(True)), "y"),
        (nullcontext(), "penalty"),
    ],
)
def test_a_scale_a_mask_or_a_factor_rules_out_the_closed_form(handler, site):
    def model(y=None):
        a = latent()
        with handler:
            numpyro.sample("y", dist.Normal(a), obs=y)
        if site == "penalty":
            numpyro.factor("penalty", -jnp.ones_like(y) * a**2)

    reason = linear_structure(Program(model, {"y": ()}))
    assert reason == f"site {site!r} is scaled, masked or a factor"


def test_first_calls_on_several_threads():
    def work(noise):
        def model(y=None):
            numpyro.sample("y", dist.Normal(latent(), noise), obs=y)

        return mb.fit(model, ROWS, steps=0).log_evidence(ROWS[2:]).iloc[0]

    usual, noises = sys.getswitchinterval(), np.array([0.7, 0.7, 1.9])
    sys.setswitchinterval(1e-5)  # so that a race is likely
    try:
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            found = list(pool.map(work, noises.tolist()))
    finally:
        sys.setswitchinterval(usual)
    np.testing.assert_allclose(found, stats.norm(0, np.hypot(1, noises)).logpdf(1.5))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_call_under_a_jax_transformation_says_what_to_use(transform):
    prior = mb.fit(plain, ROWS, steps=0)

    def work(y):
        return prior.adapt(mb.Tasks.from_arrays(x=[y.ravel()], y=[y.ravel()]))

    with pytest.raises(mb.ModelError, match=r"prior\.functions\(\)"):
        transform(work)(jnp.ones(2))
