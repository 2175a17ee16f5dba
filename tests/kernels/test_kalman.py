"""The filter, the smoother and the integral over a task's scale, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from metabayes_jax.kernels import kalman
from metabayes_jax.kernels.scale_mixture import ScalePrior, Spectrum
from metabayes_jax.methods.process.components import Drift, SmoothDrift


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def series(seed, n=25):
    """Uneven times with ties, SDs that vary, and rows that are not seen."""
    random = np.random.default_rng(seed)
    time, seen = np.sort(random.uniform(0, 10, n).round(1)), random.random(n) < 0.7
    noise, drift, smooth = random.uniform(0.2, 1.5, (3, n))
    ranges = random.uniform(0.3, 5, 2)
    gaps = jnp.diff(time, prepend=time[0])
    parts = Drift(np.log(drift), np.log(ranges[0])), SmoothDrift(np.log(smooth), np.log(ranges[1]))
    model = kalman.state_space([part.state_space(None, gaps) for part in parts], jnp.ones(n), noise)
    lag = np.abs(time - time[:, None])
    x = 3**0.5 * lag / ranges[1]
    covariance = np.outer(drift, drift) * np.exp(-lag / ranges[0])
    covariance += np.outer(smooth, smooth) * (1 + x) * np.exp(-x)
    return model, seen, random.normal(size=(n, 3)), covariance


@pytest.mark.parametrize("seed", range(5))
def test_the_filter_and_smoother_equal_a_dense_gaussian_process(seed):
    model, seen, columns, covariance = series(seed)
    observed = (covariance + np.diag(model.noise))[seen][:, seen]
    root = np.linalg.cholesky(observed)
    white, log_determinant, _ = jax.jit(kalman.whiten)(model, seen, columns)
    np.testing.assert_allclose(white[seen], np.linalg.solve(root, columns[seen]), atol=1e-10)
    assert log_determinant == pytest.approx(np.log(np.diag(root)).sum())
    gain = np.linalg.solve(observed, covariance[seen]).T
    residuals, variance = jax.jit(kalman.smooth)(model, seen, columns)
    np.testing.assert_allclose(residuals, columns - gain @ columns[seen], atol=1e-10)
    np.testing.assert_allclose(variance, np.diag(covariance - gain @ covariance[seen]), atol=1e-10)


def test_draws_have_the_dense_covariance():
    model, _, _, covariance = series(0)
    draws = kalman.simulate(model, jax.random.key(0), 100_000)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.06)
    root = jax.jacobian(lambda steps: kalman.colour(model, steps))(jnp.zeros((25, 3)))
    np.testing.assert_allclose(np.tensordot(root, root, [(1, 2), (1, 2)]), covariance, atol=1e-8)


@pytest.mark.parametrize(("rows", "size"), [(1, 1.0), (4, 0.1), (12, 3.0), (60, 20.0)])
def test_the_evidence_of_a_task_integrates_its_scale(rows, size):
    random = np.random.default_rng(rows)
    design, y = random.normal(size=(rows, 3)), size * random.normal(size=rows)

    def log_joint(log_scale):
        covariance = np.exp(1.2 * log_scale) * design @ design.T
        covariance += np.exp(2 * log_scale) * np.eye(rows)
        prior = stats.norm.logpdf(log_scale, 0, 0.5)
        return prior + stats.multivariate_normal.logpdf(y, cov=covariance)

    eigenvalues, axes = np.linalg.eigh(design.T @ design)
    task = Spectrum(float(rows), y @ y, np.abs(eigenvalues), (y @ design @ axes) ** 2)
    found = jax.nn.logsumexp(jax.jit(ScalePrior(jnp.array(0.5), 0.6).quadrature)(task)[1])
    grid = np.linspace(-4, 5, 901)
    ratio = integrate.trapezoid(np.exp([log_joint(at) - found for at in grid]), grid)
    assert ratio == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_interventions_have_the_score_and_information_of_generalised_least_squares(seed):
    model, seen, columns, covariance = series(seed)
    precision = np.linalg.inv((covariance + np.diag(model.noise))[seen][:, seen])
    found = jax.jit(kalman.interventions)(model, seen, columns)
    for effects, score, information in zip((np.eye(25), np.tri(25)), *found):
        weighted = effects[seen].T @ precision
        np.testing.assert_allclose(score, weighted @ columns[seen], atol=1e-4)
        np.testing.assert_allclose(information, np.diag(weighted @ effects[seen]), atol=1e-4)


def test_autoregressions_are_markov_processes_with_diagonal_transitions():
    random, ones = np.random.default_rng(0), jnp.ones(9)
    (correlation, loading), columns = random.uniform(0.2, 1, (2, 9, 2)), random.normal(size=(9, 3))
    dense = [kalman.Markov([[a]], [b]) for a, b in zip(correlation.T, loading.T)]
    first, second = (
        jax.jit(kalman.smooth)(kalman.state_space(parts, ones, ones), ones > 0, columns)
        for parts in (dense, [kalman.Autoregressions(correlation, loading)])
    )
    np.testing.assert_allclose(np.column_stack(first), np.column_stack(second), atol=1e-12)
