"""The grid kernels against hand calculations, `jax.grad` and a general-purpose optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.special import logsumexp, softmax

from metabayes_jax import kernels
from metabayes_jax.kernels.grid import em_steps


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64(True):
        yield


def normal_means(seed, tasks=300, points=60, noise=1.0):
    random = np.random.default_rng(seed)
    y = random.choice([-2.0, 0.0, 3.0], tasks) + random.standard_t(3, tasks)
    return -(((y[:, None] - np.linspace(y.min(), y.max(), points)) / noise) ** 2) / 2


def evidence(weights, table):
    return logsumexp(table, b=np.asarray(weights), axis=1).sum()


def test_table_sums_rows_and_treats_nan_as_impossible():
    rows, rates = np.random.default_rng(0).poisson(3, (4, 5)), np.array([-1.0, 0.5, 2.0])
    table = kernels.grid_table(lambda rate, y: y * jnp.log(rate) - rate, rates, rows)
    expected = rows.sum(axis=1)[:, None] * np.log(rates[1:]) - 5 * rates[1:]
    np.testing.assert_allclose(table[:, 1:], expected)
    assert np.all(table[:, 0] == -np.inf)


def test_table_needs_no_more_memory_for_more_rows():
    def temporary(rows):
        shapes = jax.ShapeDtypeStruct((1000,), float), jax.ShapeDtypeStruct((50, rows), float)
        table = jax.jit(lambda p, r: kernels.grid_table(lambda a, y: jnp.cos(a * y), p, r))
        return table.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary(200) < 3 * 50 * 1000 * 8


def test_posterior_survives_likelihoods_that_underflow():
    log_posterior, found = kernels.grid_posterior(np.log([0.5, 0.5]), np.array([[-5e3, -5e3 - 1]]))
    np.testing.assert_allclose(np.exp(log_posterior[0]), softmax([0, -1]))
    np.testing.assert_allclose(found, -5e3 + np.log((1 + np.exp(-1)) / 2))


@pytest.mark.parametrize("seed", range(3))
def test_gradient_is_that_of_the_mini_batch_objective(seed):
    random = np.random.default_rng(seed)
    weights, (past, batch) = random.dirichlet(np.ones(7)), random.normal(-2, 1, (2, 4, 7))

    def objective(weights):
        posterior = weights * jnp.exp(past + batch)
        return jnp.sum(posterior / posterior.sum(axis=1, keepdims=True) * batch)

    gradient, value = kernels.grid_gradient(np.log(weights), past + batch, batch)
    np.testing.assert_allclose(gradient, jax.grad(objective)(weights), rtol=1e-10)
    np.testing.assert_allclose(value, objective(weights))


def test_mirror_step_is_guarded_where_the_prior_is_tiny():
    log_prior, table = np.array([0.0, -2000.0]), np.array([[-3000.0, -1.0]])
    gradient, _ = kernels.grid_gradient(log_prior, table, table, printed=True)
    moved = kernels.grid_mirror_step(log_prior, gradient)
    assert np.all(np.abs(moved - log_prior) <= 6)


@pytest.mark.parametrize("conflict", [0.0, 3000.0])
def test_fast_em_equals_em_in_log_space(conflict):
    table = 20 * normal_means(0)
    start = jax.nn.log_softmax(-conflict * np.linspace(0, 1, 60))
    plain, traces = start, []
    for _ in range(12):
        plain = kernels.grid_em_step(plain, table)
        traces.append(kernels.grid_posterior(plain, table)[1].sum())
    fast, found, compiled = start, [], jax.jit(em_steps, static_argnums=5)
    while len(found) < 12:
        fast, trace, _ = compiled(fast, table, np.ones(300), 12 - len(found), -np.inf, 12)
        found += [value for value in np.asarray(trace)[1:] if not np.isnan(value)]
    np.testing.assert_allclose(fast, plain, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(found, traces, rtol=1e-10)
    assert np.all(np.diff(found) > 0)


@pytest.mark.parametrize(("seed", "noise"), [(0, 1.0), (1, 3.0), (2, 0.3), (3, 0.02), (4, 1.0)])
def test_optimum_meets_its_bound(seed, noise):
    table = normal_means(seed, noise=noise)
    if seed == 4:  # the order of the points is only a hint
        table = np.random.default_rng(0).permutation(table, axis=1)
    weights, shortfall = jax.jit(kernels.grid_optimum)(table)
    assert np.min(weights) >= 0 and np.sum(weights) == pytest.approx(1)
    slopes = np.exp(table - logsumexp(table, b=np.asarray(weights), axis=1)[:, None]).mean(axis=0)
    assert 300 * np.log(slopes.max()) == pytest.approx(float(shortfall), abs=1e-8)
    assert shortfall <= 1e-3


def test_optimum_is_no_worse_than_a_general_optimiser():
    table = normal_means(5)
    likelihood = np.exp(table)

    def loss(w):
        return 300 * w.sum() - np.log(likelihood @ w).sum(), 300 - (
            1 / (likelihood @ w)
        ) @ likelihood

    peer = scipy.optimize.minimize(loss, np.full(60, 1 / 60), jac=True, bounds=[(1e-12, 1)] * 60).x
    weights, _ = jax.jit(kernels.grid_optimum)(table)
    assert -1e-3 < evidence(weights, table) - evidence(peer / peer.sum(), table) < 0.1
