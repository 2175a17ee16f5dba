"""`converged` is measured: inference or a fit that has failed says so."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

import metabayes_jax as mb

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
LEVELS = mb.Tasks.from_arrays(y=RANDOM.normal(RANDOM.normal(0, 3, (16, 1)), 1.0, (16, 8)))


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 5.0))), obs=y)


def test_a_guide_that_a_high_rate_throws_about_has_not_converged():
    method = mb.Variational(optimizer=optax.sgd(3.0), inner_steps=3)
    counts = mb.Regression("y", family="poisson")
    tasks = mb.Tasks.from_arrays(y=RANDOM.poisson(0.3, (16, 2)))
    good = mb.fit(counts, tasks, method=mb.Variational(), steps=0)
    assert good.adapt(tasks).diagnostics()["converged"].all()
    with pytest.warns(mb.MetaBayesWarning, match="did not converge|conflict|is poor"):
        assert not good.with_method(method).adapt(tasks).diagnostics()["converged"].all()


def test_mean_field_guides_that_stop_early_fail_in_adapting_and_in_fitting():
    def many(y=None):
        means = numpyro.sample("means", dist.Normal(0.0, 5.0).expand([40]).to_event(1))
        numpyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=y)

    tasks = mb.Tasks.from_arrays(y=RANDOM.normal(RANDOM.normal(0, 5, (4, 1, 40)), 1, (4, 2, 40)))
    prior = mb.fit(many, tasks, method=mb.Variational(inner_steps=300), steps=0)
    assert prior.adapt(tasks).diagnostics()["converged"].all()
    early = mb.Variational(inner_steps=3, calibrate=False)
    with pytest.warns(mb.MetaBayesWarning, match="did not converge"):
        assert not prior.with_method(early).adapt(tasks).diagnostics()["converged"].any()
    with pytest.warns(mb.MetaBayesWarning, match="The guides of 100% of the tasks"):
        assert not mb.fit(many, tasks, method=early).info["converged"]


@pytest.mark.parametrize("kind", [mb.Laplace, mb.Variational, mb.Grid])
def test_a_fit_that_is_cut_short_has_not_converged(kind):
    assert mb.fit(level, LEVELS, method=kind(calibrate=False)).info["converged"]
    assert not mb.fit(level, LEVELS, method=kind(calibrate=False), steps=1).info["converged"]


@pytest.mark.parametrize(
    ("axis", "problem"), [(np.linspace(-1, 1, 41), "edge"), (np.linspace(-40, 40, 17), "coarse")]
)
def test_a_fit_on_a_grid_that_does_not_suit_the_tasks_has_not_converged(axis, problem):
    with pytest.warns(mb.MetaBayesWarning, match=problem):
        assert not mb.fit(level, LEVELS, method=mb.Grid({"mean": axis})).info["converged"]


def test_narrow_modes_far_apart_do_not_hide_a_coarse_grid():
    def square(y=None):
        numpyro.sample(
            "y", dist.Normal(jnp.square(numpyro.sample("b", dist.Normal())), 0.01), obs=y
        )

    task = mb.Tasks.from_arrays(y=[[1.1]])
    prior = mb.fit(square, task, method=mb.Grid({"b": np.linspace(-4, 4, 41)}), steps=0)
    with pytest.warns(mb.MetaBayesWarning, match="too coarse"):
        assert not prior.adapt(task).diagnostics()["converged"].any()


def test_guides_of_tasks_with_no_noise_say_that_it_collapsed():
    tasks = mb.Tasks.from_arrays(y=np.arange(8.0)[:, None].repeat(4, axis=1))
    method = mb.Variational(calibrate=False, inner_steps=20)
    with pytest.raises(mb.DataError, match="noise collapsed"):
        mb.fit(mb.Regression("y", noise="shared"), tasks, method=method)
