"""Models that solve an ODE, against their closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.ode import odeint

import metabayes_jax as mb
import models
from experiments.dynamics import theoph
from metabayes_jax.model.solvers import has_solver, through_solvers


def by_odeint(rate, times):
    return odeint(lambda y, _: -rate * y, 1.0, times)


def by_diffrax(rate, times):
    term, control = diffrax.ODETerm(lambda _, y, __: -rate * y), diffrax.PIDController(1e-8, 1e-8)
    options = {"saveat": diffrax.SaveAt(ts=times), "stepsize_controller": control, "throw": False}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, times[-1], 0.1, 1.0, **options).ys


@pytest.mark.parametrize("solve", [by_odeint, pytest.param(by_diffrax, marks=pytest.mark.slow)])
def test_reverse_mode_over_a_hessian(solve):
    def total(rate):
        return through_solvers(solve, rate, jnp.arange(3.0)).sum()

    with jax.enable_x64(True):
        third = jax.jit(jax.grad(jax.hessian(total)))(0.7)
    assert float(third) == pytest.approx(-np.exp(-0.7) - 8 * np.exp(-1.4), rel=1e-4)


def test_a_stiff_point_is_given_up_on():
    found = jax.vmap(lambda rate: through_solvers(by_odeint, rate, jnp.arange(3.0)))
    np.testing.assert_allclose(found(jnp.array([1.0, 1e9]))[:, -1], [np.exp(-2), np.nan], rtol=1e-4)


@pytest.mark.slow
def test_repeated_doses_add_up_whether_given_or_queried():
    rows = pd.DataFrame({"task": 0, "time": [0, 2, 12, 12, 24, 30.0], "dose": [20, 0, 0, 4, 4, 0]})
    rows["concentration"] = [None, 18.0, 15.0, None, None, None]

    def closed_form(time, dose, concentration=None):
        clearance = numpyro.sample("clearance", dist.LogNormal(-4.0, 1.5))
        volume = numpyro.sample("volume", dist.LogNormal(0.0, 1.5))
        decay = jnp.exp(-clearance / volume * jnp.abs(time[:, None] - time))
        level = numpyro.deterministic("level", jnp.tril(decay, -1) @ dose / volume)
        numpyro.sample("concentration", dist.Normal(level, 2.0), obs=concentration)

    found, expected = (
        mb.fit(model, rows, time="time", steps=0).adapt(rows[:4]).predict(rows[4:], target="level")
        for model in (models.repeated_doses, closed_form)
    )
    np.testing.assert_allclose(found, expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.ci
def test_theoph_as_an_ode_and_in_closed_form_agree_with_nlme():
    found = theoph.estimates(mb.Laplace(calibrate=False))
    np.testing.assert_allclose(found["odeint"], found["closed form"], rtol=0.01)
    np.testing.assert_allclose(found["odeint"], found["nlme"], rtol=0.06)


@pytest.mark.slow
def test_diffrax_from_fit_to_forecast():
    def decay(solve):
        def model(t, y=None):
            rate = numpyro.sample("rate", dist.LogNormal(-1.0, 0.5))
            numpyro.sample("y", dist.Normal(solve(rate, t), 0.05), obs=y)

        return model

    rows = pd.DataFrame({"task": 0, "t": np.arange(6) + 0.5}).eval("y = 0.7 ** t")
    found, expected = (
        mb.fit(decay(solve), rows, time="t", steps=0).adapt(rows[:3]).predict(rows[3:])
        for solve in (by_diffrax, lambda rate, t: jnp.exp(-rate * t))
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_solvers_are_still_known_by_the_names_of_their_calls():
    """If this fails, a release of JAX or Diffrax has renamed one: see model/solvers.py."""
    for solve in (by_odeint, by_diffrax):
        assert has_solver(jax.make_jaxpr(solve)(0.7, jnp.arange(3.0))), solve.__name__


def test_a_rule_of_the_users_own_is_not_taken_for_a_solver():
    @jax.custom_vjp
    def halved(x):
        return jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)

    halved.defvjp(lambda x: (halved(x), None), lambda _, g: (g,))
    assert not has_solver(jax.make_jaxpr(halved)(3.0))


def test_odeint_has_a_derivative_at_rest_and_when_the_model_maps_it():
    """At rest its error is 0, so the derivative of its step size would be NaN."""

    def total(rates):
        return jax.vmap(by_odeint, (0, None))(rates, jnp.arange(3.0)).sum()

    found = jax.jit(jax.grad(lambda rates: through_solvers(total, rates)))(jnp.array([0.0, 0.7]))
    np.testing.assert_allclose(found, [-3, -np.exp(-0.7) - 2 * np.exp(-1.4)], rtol=1e-3)
