"""`Prior.functions` against the frame interface, and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.distributions import cdf

SLOW = pytest.mark.slow
LINE = mb.Regression("y", "x", noise="shared")
CASES = {
    "Conjugate": (LINE, {"method": mb.Conjugate(calibrate=False)}),
    "Laplace": (LINE, {"method": mb.Laplace(steps=0)}),
    "default": (mb.Regression("y", "x"), {}),
    "Variational": (LINE, {"method": mb.Variational(steps=0)}),
    "Grid": (LINE, {"method": mb.Grid(points=15)}),
    "MAML": (LINE, {"method": mb.baselines.MAML(steps=20, precision="float64")}),
    "Curves": (mb.Curves("y"), {"time": "x", "attributes": "kind"}),
}


@pytest.fixture(
    scope="module", params=[*[*CASES][:2], *(pytest.param(k, marks=SLOW) for k in [*CASES][2:])]
)
def prior(request, lines):
    (model, options), table = CASES[request.param], lines()
    return mb.fit(model, table.assign(kind=np.array(["a", "b"])[table.task % 2]), **options)


def test_they_give_what_the_frames_do_whatever_is_masked(prior, lines):
    (adapt, predict, draw), task = prior.functions(), lines(1, seed=1).assign(kind="b")
    expected = prior.adapt(task[:3]).predict(task[3:])
    mask, (x, y) = np.arange(6) < 3, task[["x", "y"]].to_numpy().T

    @jax.jit
    def run(rows):
        belief = adapt(rows | {"kind": "b"}, mask)
        fn = predict(belief, {"x": x[3:]})
        found = [fn.mean, fn.variance**0.5, fn.icdf(0.95), fn.log_prob(y[3:])]
        return jnp.array(found), fn.cdf(found[2]), draw(belief, jax.random.key(0)), fn

    with jax.enable_x64(True):
        found, levels, drawn, fn = run(
            {"x": np.where(mask, x, np.nan), "y": np.where(mask, y, 1e9)}
        )
        draws = np.asarray(fn.sample(jax.random.key(0), (4000,)))
    np.testing.assert_allclose(found.T, expected[["mean", "sd", "upper", "log_prob"]], atol=2e-3)
    np.testing.assert_allclose(levels, 0.95, atol=1e-4)
    np.testing.assert_allclose(draws.mean(axis=0), expected["mean"], atol=0.1)
    assert {"intercept", "x"} <= drawn.keys()


def test_gradients_under_vmap_are_those_of_finite_differences(prior, lines):
    adapt, predict, _ = prior.functions()
    x, y = lines(2, seed=1)[["x", "y"]].to_numpy().T.reshape(2, 2, 6)

    def spread(x, y):
        fn = predict(adapt({"x": x, "y": y, "kind": "a"}), {"x": np.ones(1)})
        return (fn.mean + fn.variance).sum()

    if isinstance(prior.method, mb.Variational | mb.GaussianProcess):
        with pytest.raises(mb.ModelError, match="cannot give derivatives"):
            jax.grad(spread)(x[0], y[0])
        return
    with jax.enable_x64(True):
        both, step = jax.jit(jax.vmap(jax.value_and_grad(spread))), 1e-5 * np.eye(6)[0]
        (here, gradient), (there, _) = jax.device_get((both(x, y), both(x + step, y)))
    np.testing.assert_allclose(gradient[:, 0], (there - here) / 1e-5, rtol=1e-2, atol=1e-4)


def test_rows_that_do_not_fit_are_named(lines):
    adapt = mb.fit(LINE, lines(), steps=0).functions().adapt
    with pytest.raises(mb.DataError, match="no column 'x'"):
        adapt({"y": np.ones(2)})
    with pytest.raises(mb.DataError, match="one length"):
        adapt({"x": np.ones(2), "y": np.ones(2)}, np.ones(3, bool))


def test_the_cdf_of_a_count_is_flat_between_whole_numbers():
    x = jnp.array([-0.5, 2.0, 2.5, 3.0])
    np.testing.assert_allclose(cdf(dist.Poisson(7.0), x), stats.poisson.cdf(x, 7), rtol=1e-4)


@SLOW
@pytest.mark.ci
def test_an_attribute_is_not_read_from_a_masked_row(lines):
    def level(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0.0, 10.0))), obs=y)

    rows = lines().assign(size=lambda f: f.task / 4, y=lambda f: f.y + f.task)
    prior = mb.fit(level, rows, attributes=["size"], method=mb.Conjugate(calibrate=False))
    given = {"y": jnp.array([0.0, 9.0]), "size": jnp.array([jnp.nan, 2.0])}
    found = prior.functions()[0](given, jnp.array([False, True])).log_evidence
    assert found == pytest.approx(prior.log_evidence(rows[:1].assign(y=9, size=2)).item(), abs=1e-3)
