"""BFGS against SciPy, the pooled fit against statsmodels, and any Optax optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import statsmodels.api as sm
from scipy import optimize

import metabayes_jax as mb
import models
from metabayes_jax.data.tasks import Rows
from metabayes_jax.fitting.bfgs import BFGS
from metabayes_jax.fitting.pooling import fit_pooled, joint_levels, written_mode
from metabayes_jax.model.program import Program


@pytest.mark.parametrize("reuse_hessian", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_bfgs_finds_the_maximum_that_scipy_finds(seed, reuse_hessian):
    start = np.random.default_rng(seed).normal(0.5, 0.5, 3)

    def objective(x):
        return -optimize.rosen(x), -optimize.rosen_der(x)

    bfgs = BFGS(objective, optimize.rosen_hess, np.full(3, 2.0), 1e-12, 0.0, reuse_hessian)
    end, trace, converged = bfgs.maximise(start, 500)
    expected = optimize.minimize(optimize.rosen, start, jac=optimize.rosen_der).x
    assert converged and np.all(np.diff(trace) >= 0)
    np.testing.assert_allclose(end.position, expected, atol=1e-4)


def counts(x, y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Poisson(jnp.exp(level + numpyro.param("slope", 0.0) * x)), obs=y)


@pytest.mark.parametrize("fit", [fit_pooled, written_mode])
def test_the_pooled_fit_is_the_generalised_linear_model(fit):
    random = np.random.default_rng(0)
    x = random.normal(size=800)
    rows = Rows({"x": x, "y": random.poisson(np.exp(3 + 0.4 * x))}, {"y": np.ones(800, bool)})
    with jax.enable_x64(True):
        program = Program(counts, {"x": (), "y": ()}, ["y"])
        z, phi, *_ = fit(program, rows, np.zeros(1), np.zeros(1))
    glm = sm.GLM(rows.columns["y"], sm.add_constant(x), sm.families.Poisson()).fit()
    np.testing.assert_allclose(np.append(z, phi), glm.params, atol=1e-3)


def test_joint_levels_lists_each_value_of_the_discrete_latents_once():
    def levels(switches):
        def model(y=None):
            kind = numpyro.sample("kind", dist.Categorical(jnp.ones(3) / 3))
            on = numpyro.sample("on", dist.Bernoulli(0.5).expand([switches]).to_event(1))
            numpyro.sample("y", dist.Normal(kind + on.sum()), obs=y)

        return joint_levels(Program(model, {"y": ()}))

    found = levels(2)
    expected = [[kind, a, b] for kind in range(3) for a in range(2) for b in range(2)]
    assert np.column_stack([found["kind"], found["on"]]).tolist() == expected
    with pytest.raises(mb.ModelError, match="more than 4,096 joint values"):
        levels(11)


OPTAX = {
    "lbfgs": optax.lbfgs(),
    "plateau": optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(patience=20)),
}


@pytest.mark.parametrize("name", [pytest.param("lbfgs", marks=pytest.mark.slow), "plateau"])
def test_maml_takes_optimisers_that_need_the_loss(lines, name):
    method = mb.baselines.MAML(shots=3, steps=100, rate=0.1, optimizer=OPTAX[name])
    objective = mb.fit(models.line, lines().eval("y = y + 5"), method=method).info["objective"]
    assert objective[-20:].mean() > objective[0] + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTAX)
def test_guides_take_them_too(lines, name):
    model, rows = mb.Regression("y", "x", noise="shared"), lines(2)
    found, exact = (
        mb.fit(model, lines(), method=method).adapt(rows).summary()[["mean", "sd"]]
        for method in (mb.Variational(steps=0, optimizer=OPTAX[name]), mb.Conjugate(steps=0))
    )
    np.testing.assert_allclose(found, exact, atol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTAX)
def test_and_so_do_many_shared_params(lines, name):
    method = mb.Variational(steps=6, inner_steps=20, calibrate=False, shared_optimizer=OPTAX[name])
    prior = mb.fit(mb.Regression("y", "x", hidden=(8, 8), noise="shared"), lines(), method=method)
    assert prior.info["objective"][-1] > prior.info["objective"][0] + 1
