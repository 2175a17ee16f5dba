"""Latents in each row, against brute force, closed forms and a filter on a fine grid."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.data.tasks import Rows
from metabayes_jax.model import smoothing
from metabayes_jax.model.program import Program, Traits

Y, COUNTS = np.array([0.1, 3.2, 2.5, -0.4, 1.0, 2.0]), np.array([0, 1, 5, 30, 2, 0])
SEEN, MEAN, N = np.array([True, True, False, True, True, False]), 0.3, 6
START, MOVES = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.2, 0.8]])
WALK = 0.25 * (1 + np.minimum.outer(range(N), range(N)))


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def traced(model, y=Y, seen=SEEN):
    program = Program(model, {"y": []}, ["y"] * (y.dtype.kind == "i"), Traits(clocks=()))
    return program, Rows({"y": y}, dict.fromkeys(program.model.observed, seen))


def evidence(model, y=Y, seen=SEEN):
    """And its derivative in the task's one latent."""
    program, rows = traced(model, y, seen)
    total = jax.value_and_grad(lambda mean: program.log_likelihood({"mean": mean}, rows).sum())
    return np.array(jax.jit(total)(MEAN))


def with_slope(function):
    return [function(MEAN), (function(MEAN + 1e-5) - function(MEAN - 1e-5)) / 2e-5]


def paths(model, site, seen=SEEN):
    program, rows = traced(model, seen=seen)
    keys = jax.random.split(jax.random.key(0), 20_000)
    return np.asarray(
        jax.jit(partial(smoothing.draws, program))({"mean": MEAN}, rows, keys)[0][site]
    )


def task_mean():
    return numpyro.sample("mean", dist.Normal())


def hidden_markov(y):
    mean = task_mean()

    def step(before, y):
        state = numpyro.sample("state", dist.Categorical(jnp.asarray(MOVES)[before]))
        numpyro.sample("y", dist.Normal(mean + 3 * state), obs=y)
        return state, None

    scan(step, numpyro.sample("start", dist.Categorical(START)), y)


def every_path(mean):
    states = np.array([*itertools.product([0, 1], repeat=N + 1)])
    chances = START[states[:, 0]] * MOVES[states[:, :-1], states[:, 1:]].prod(axis=1)
    return states[:, 1:], chances * stats.norm.pdf(Y, mean + 3 * states[:, 1:])[:, SEEN].prod(
        axis=1
    )


def test_a_markov_chain_is_summed_over_every_path():
    expected = with_slope(lambda mean: np.log(every_path(mean)[1].sum()))
    np.testing.assert_allclose(evidence(hidden_markov), expected, atol=1e-8)


def test_drawn_states_have_the_joint_posterior():
    (states, weights), drawn = every_path(MEAN), paths(hidden_markov, "state")
    expected = states.T * weights @ states / weights.sum()
    np.testing.assert_allclose(drawn.T @ drawn / len(drawn), expected, atol=0.012)


def test_a_level_that_a_row_rules_out_leaves_the_gradient_finite():
    def inflated(y):
        rate = jnp.exp(task_mean())
        with numpyro.plate("rows", len(y)):
            present = numpyro.sample("present", dist.Bernoulli(0.6))
            numpyro.sample("y", dist.Poisson(present * rate), obs=y)

    def summed(mean):
        return np.log(0.4 * (COUNTS == 0) + 0.6 * stats.poisson.pmf(COUNTS, np.exp(mean))) @ SEEN

    np.testing.assert_allclose(evidence(inflated, COUNTS), with_slope(summed), atol=1e-7)


@pytest.mark.parametrize(
    "family",
    [
        dist.Bernoulli,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (dist.Poisson, partial(dist.Binomial, 1))
        ),
    ],
)
def test_a_chance_of_zero_has_finite_higher_derivatives(family):
    def absorbing(y):
        chance = jax.nn.sigmoid(task_mean())

        def step(before, y):
            moves = jnp.array([[1.0, 0.0], [1 - chance, chance]])
            alive = numpyro.sample("alive", dist.Categorical(moves[before]))
            numpyro.sample("y", family(alive * chance), obs=y)
            return alive, None

        scan(step, 1, y)

    program, rows = traced(absorbing, np.array([1, 0, 0, 1, 0, 0]))
    slope = jax.grad(lambda mean: program.log_likelihood({"mean": mean}, rows).sum())
    curvature = jax.jit(jax.value_and_grad(jax.jacfwd(slope)))
    expected = with_slope(lambda mean: curvature(mean)[0])
    np.testing.assert_allclose(curvature(MEAN), expected, atol=1e-6, equal_nan=False)


def by_scan(y):
    def step(before, y):
        level = numpyro.sample("level", dist.Normal(before, 0.5))
        numpyro.sample("y", dist.Normal(level), obs=y)
        return level, None

    scan(step, task_mean(), y)


def by_random_walk(y):
    level = numpyro.sample("level", dist.GaussianRandomWalk(0.5, len(y)))
    numpyro.sample("y", dist.Normal(task_mean() + level), obs=y)


def by_cumsum(y):
    steps = numpyro.sample("steps", dist.Normal().expand([len(y)]).to_event(1))
    numpyro.sample("y", dist.Normal(task_mean() + 0.5 * jnp.cumsum(steps)), obs=y)


def by_jax_scan(y):
    steps = numpyro.sample("steps", dist.Normal(0.0, 0.5), sample_shape=(len(y),))
    level = jax.lax.scan(lambda x, step: (x + step, x + step), task_mean(), steps)[1]
    numpyro.sample("y", dist.Normal(level), obs=y)


def by_state_space(y):
    halves = numpyro.sample("halves", dist.GaussianStateSpace(len(y), jnp.eye(2), jnp.eye(2) / 8))
    numpyro.sample("y", dist.Normal(task_mean() + halves.sum(axis=1)), obs=y)


def by_logarithms(y):
    def step(before, y):
        size = numpyro.sample("size", dist.LogNormal(jnp.log(before), 0.5))
        numpyro.sample("y", dist.Normal(jnp.log(size)), obs=y)
        return size, None

    scan(step, jnp.exp(task_mean()), y)


def of_a_walk(mean):
    covariance = (WALK + np.eye(N))[np.ix_(SEEN, SEEN)]
    return stats.multivariate_normal(cov=covariance).logpdf(Y[SEEN] - mean)


@pytest.mark.parametrize(
    "model",
    [by_scan, by_random_walk, by_cumsum]
    + [
        pytest.param(x, marks=[pytest.mark.slow, pytest.mark.ci])
        for x in (by_jax_scan, by_state_space, by_logarithms)
    ],
)
def test_a_gaussian_chain_has_the_multivariate_normal_density(model):
    np.testing.assert_allclose(evidence(model), with_slope(of_a_walk), atol=1e-8)


@pytest.mark.parametrize(
    ("model", "site", "level"),
    [
        (by_random_walk, "level", lambda x: x + MEAN),
        pytest.param(by_scan, "level", lambda x: x, marks=[pytest.mark.slow, pytest.mark.ci]),
        pytest.param(by_logarithms, "size", np.log, marks=[pytest.mark.slow, pytest.mark.ci]),
    ],
)
def test_drawn_levels_have_the_joint_posterior(model, site, level):
    gain = WALK[:, SEEN] @ np.linalg.inv((WALK + np.eye(N))[np.ix_(SEEN, SEEN)])
    drawn = level(paths(model, site))
    np.testing.assert_allclose(drawn.mean(axis=0), MEAN + gain @ (Y[SEEN] - MEAN), atol=0.02)
    np.testing.assert_allclose(np.cov(drawn.T), WALK - gain @ WALK[SEEN], atol=0.02)


def test_a_gamma_rate_in_each_row_gives_a_negative_binomial():
    def counts(y):
        mean = jnp.exp(task_mean())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Poisson(mean * numpyro.sample("u", dist.Gamma(2, 2))), obs=y)

    expected = with_slope(
        lambda mean: stats.nbinom.logpmf(COUNTS, 2, 2 / (2 + np.exp(mean))) @ SEEN
    )
    np.testing.assert_allclose(evidence(counts, COUNTS), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("fn", [dist.Gamma(2, 2), dist.Beta(2, 3), dist.StudentT(4)], ids=type)
def test_a_row_effect_that_is_not_normal_is_integrated_out(fn):
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(MEAN, 1e-4))
        effect = numpyro.sample("effect", fn.expand([len(y)]))
        numpyro.sample("y", dist.Normal(mean + effect), obs=y)

    grid = np.linspace(-20, 20, 40_000)
    density = np.where(fn.support(grid), np.exp(fn.log_prob(grid.clip(*_bounds(fn)))), 0) * 1e-3
    expected = np.log(stats.norm.pdf(Y[:, None], MEAN + grid) @ density).sum()
    rows = pd.DataFrame({"task": 0, "y": Y})
    assert mb.fit(model, rows, steps=0).log_evidence(rows).item() == pytest.approx(
        expected, abs=0.01
    )


def _bounds(fn):
    return getattr(fn.support, "lower_bound", -99) + 1e-9, getattr(
        fn.support, "upper_bound", 99
    ) - 1e-9


def test_a_state_with_positive_steps_may_be_negative():
    def model(y):
        mean = task_mean()

        def step(before, y):
            level = 0.5 * before + numpyro.sample("gain", dist.LogNormal(0.0, 0.01)) - 10 * mean
            numpyro.sample("y", dist.Normal(level), obs=y)
            return level, None

        scan(step, 0.0, y)

    def nearly(mean):
        return stats.norm.logpdf(Y, (1 - 10 * mean) * (2 - 0.5 ** np.arange(N))) @ SEEN

    np.testing.assert_allclose(evidence(model), with_slope(nearly), rtol=1e-3)


def test_a_lag_is_refused_though_only_a_short_task_shows_it():
    def model(dose, y=None):
        effect = numpyro.sample("effect", dist.Normal().expand([len(dose)]))
        numpyro.sample("y", dist.Normal(task_mean() * jnp.pad(dose, (1, 0))[:-1] + effect), obs=y)

    rows = pd.DataFrame({"task": [0, 0, 0, 0, 1, 1], "t": range(N), "dose": np.eye(N)[4], "y": Y})
    with pytest.raises(mb.ModelError, match="changes its likelihood"):
        mb.fit(model, rows, time="t")


def on_a_grid(y, step_density, density, mean):
    """The filter of a walk from 0, with no approximation but that of the grid."""
    grid, total = np.linspace(-12, 12, 1201), 0.0
    moves, chances = step_density(grid - grid[:, None]), 1.0 * (np.abs(grid) < 1e-9)
    for value in y:
        chances = chances @ moves / moves[600].sum() * density(value, mean + grid)
        total, chances = total + np.log(chances.sum()), chances / chances.sum()
    return total


def volatility(y):
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(0.3, len(y)))
    numpyro.sample("y", dist.Normal(0.0, jnp.exp(task_mean() + walk)), obs=y)


def jumps(y):
    def step(before, y):
        jump = numpyro.sample("jump", dist.Bernoulli(0.1))
        level = numpyro.sample("level", dist.Normal(before, jnp.where(jump, 1.5, 0.1)))
        numpyro.sample("y", dist.Normal(level, 0.5), obs=y)
        return level, None

    scan(step, task_mean(), y)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("model", [volatility, jumps])
def test_an_approximate_filter_is_within_a_hundredth_of_a_nat_in_a_row(model):
    random, pdf = np.random.default_rng(0), stats.norm.pdf
    if model is volatility:
        y = random.normal(0, np.exp(MEAN + random.normal(0, 0.3, 100).cumsum()))
        parts = partial(pdf, scale=0.3), lambda y, x: pdf(y, 0, np.exp(x))
    else:
        y = random.normal(
            random.normal(0, np.where(random.random(100) < 0.1, 1.5, 0.1)).cumsum(), 0.5
        )
        parts = lambda x: 0.9 * pdf(x, 0, 0.1) + 0.1 * pdf(x, 0, 1.5), partial(pdf, scale=0.5)
    found = evidence(model, y, np.ones(100, bool))[0]
    assert found == pytest.approx(on_a_grid(y, *parts, MEAN), abs=1.0)


def test_a_factor_may_sum_over_the_rows():
    def summed(y):
        numpyro.factor("all", dist.Normal(task_mean()).log_prob(y).sum())

    expected = with_slope(lambda mean: stats.norm.logpdf(Y, mean) @ SEEN)
    np.testing.assert_allclose(evidence(summed), expected, atol=1e-8)


def in_a_loop(y):
    level = [numpyro.sample(f"level {t}", dist.Normal()) for t in range(len(y))]
    numpyro.sample("y", dist.Normal(task_mean() + jnp.stack(level)), obs=y)


def one_short(y):
    steps = numpyro.sample("steps", dist.Normal().expand([len(y) - 1]))
    numpyro.sample("y", dist.Normal(task_mean() + jnp.pad(steps.cumsum(), (1, 0))), obs=y)


def moving_average(y):
    shocks = numpyro.sample("shocks", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Normal(task_mean() + shocks + jnp.pad(shocks, (1, 0))[:-1]), obs=y)


def latent_process(y):
    f = numpyro.sample("f", dist.MultivariateNormal(jnp.zeros(len(y)), 1 + jnp.eye(len(y))))
    numpyro.sample("y", dist.Normal(task_mean() + f), obs=y)


def counting(y):
    mean = task_mean()

    def step(count, y):
        count += numpyro.sample("event", dist.Bernoulli(0.2))
        numpyro.sample("y", dist.Normal(mean + count), obs=y)
        return count, None

    scan(step, 0, y)


def own_target(y):
    effect = numpyro.sample("effect", dist.Normal(y))
    numpyro.sample("y", dist.Normal(task_mean() + effect), obs=y)


def many_units(y):
    present = numpyro.sample("present", dist.Bernoulli(0.5).expand([len(y), 11]))
    numpyro.sample("y", dist.Normal(task_mean() + present.sum(axis=1)), obs=y)


def penalty(y):
    numpyro.factor("penalty", -((mean := task_mean()) ** 4))
    numpyro.sample("y", dist.Normal(mean), obs=y)


@pytest.mark.parametrize(
    ("model", "time", "message"),
    [
        (by_scan, None, "'level'.*carries values from row to row.*time="),
        (in_a_loop, "t", "'level 23' only for some numbers of rows.*scan"),
        (one_short, "t", r"'steps' has the shape \(22,\) for 23 rows"),
        (moving_average, "t", "'shocks'.*changes its likelihood.*carry of a scan"),
        (latent_process, "t", "'f'.*changes its likelihood"),
        (counting, "t", "'event' in more than the last row"),
        (own_target, "t", "'y' in its own row"),
        (many_units, None, "2,048 joint values"),
        (penalty, None, "'penalty' reads no column"),
    ],
)
def test_a_refusal_says_what_the_model_did(model, time, message):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(model, pd.DataFrame({"task": 0, "t": range(N), "y": Y}), time=time)
