"""The EM steps that learn how tasks differ, on random linear models."""

import numpy as np
import pytest
from scipy import special, stats

from metabayes_jax.methods.process.differences import expectation, kinds
from metabayes_jax.methods.process.differences.whitening import Batch

TASKS, ROWS, SIZE = 60, 4, 6


def batch(random):
    design = random.normal(size=(TASKS, ROWS, SIZE))
    weights = random.normal(size=(TASKS, 2)) @ random.normal(size=(2, SIZE)) + 1
    y = (design @ weights[..., None])[..., 0] + random.normal(size=(TASKS, ROWS))
    log_scales, zeros = random.normal(0, 0.3, (2, TASKS)), np.zeros(TASKS)
    return Batch(np.dstack([design, y]), zeros + ROWS, *log_scales, zeros, *[zeros] * 3)


def test_the_log_density_is_that_of_a_multivariate_normal():
    tasks = batch(random := np.random.default_rng(0))
    root, mean = random.normal(size=(SIZE, SIZE)), random.normal(size=(2, SIZE))
    prior = expectation.LinearPrior(mean, root @ root.T, level=0.7, noise=1.3, power=0.6)
    expected = []
    for columns, own, outer in zip(tasks.columns, tasks.log_scale, tasks.expected_log_scale):
        x, y, (spread, usual) = (
            columns[:, :-1],
            columns[:, -1],
            np.exp([0.6 * (own + outer), 0.6 * outer]),
        )
        covariance = spread**2 * x @ root @ root.T @ x.T + 1.3 * np.eye(ROWS)
        covariance += 0.7 * usual**2 * np.outer(x[:, 0], x[:, 0])
        centre = x @ (mean[0] + (1 + spread - usual) * mean[1])
        expected.append(stats.multivariate_normal.logpdf(y, centre, covariance))
    found = expectation.e_step(prior, [tasks]).log_density - ROWS * np.log(2 * np.pi) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize(("seed", "prior_tasks"), [(0, 0.0), (1, 3.0), (2, 100.0)])
def test_em_on_the_covariance_never_lowers_its_objective(seed, prior_tasks):
    """The objective is the log-density under an inverse-Wishart prior about the kernel."""
    tasks = batch(np.random.default_rng(seed))._replace(expected_log_scale=np.zeros(TASKS))
    kernel = np.exp(-np.abs(np.subtract.outer(*[np.arange(SIZE)] * 2)))
    prior, values = expectation.LinearPrior(np.zeros((2, SIZE)), kernel, 0.2, 1.0, 0.5), []
    for _ in range(30):
        found = expectation.e_step(prior, [tasks])
        ratio = np.linalg.solve(prior.covariance, kernel)
        log_prior = prior_tasks * (np.linalg.slogdet(ratio)[1] - np.trace(ratio)) / 2
        values.append(found.log_density.sum() + log_prior)
        mean, moments = (
            prior.covariance @ found.scores.mean(axis=0),
            expectation.m_step(prior, found),
        )
        covariance = (TASKS * moments + prior_tasks * kernel) / (TASKS + prior_tasks)
        prior = prior._replace(mean=prior.mean + np.outer([0, 1], mean), covariance=covariance)
    assert np.diff(values).min() > -1e-8
    assert values[-1] > values[0] + 10


def likelihood(random, scores, attributes, noise):
    """Of scores that are seen with independent errors: for two folds, and for all tasks."""
    n, size = scores.shape
    precision = np.tile(np.eye(size) / noise**2, (3, n, 1, 1))
    linear = np.tile(random.normal(scores, noise) / noise**2, (3, 1, 1))
    weight = 1.0 * (np.arange(n) % 2 != np.arange(3)[:, None])
    return kinds.Likelihood(
        precision, linear, np.ones((3, n)), np.tile(attributes, (3, 1, 1)), weight
    )


@pytest.mark.parametrize("seed", range(3))
def test_em_on_the_kinds_never_lowers_its_objective(seed):
    random = np.random.default_rng(seed)
    tasks = likelihood(random, random.standard_t(3, (80, 3)), random.normal(size=(80, 2)), 0.7)
    tasks = tasks._replace(spread=random.lognormal(0, 0.3, (3, 80)))
    mixture, values = (
        kinds.Mixture.standard(tasks, 3)._replace(means=random.normal(size=(3, 3, 3))),
        [],
    )
    for _ in range(30):
        found = kinds.e_step(mixture, tasks)
        values.append(kinds.objective(mixture, tasks, found))
        mixture = kinds.m_step(mixture, tasks, found)
    assert np.diff(values, axis=0).min() > -1e-8
    assert (values[-1] > values[0] + 5).all()


@pytest.mark.parametrize(
    ("means", "sds"),
    [
        ([[0, 0, 0]], [[1, 1, 1]]),
        ([[-1, 0, 0], [1, 0, 0], [0, 2, 0]], [[0.3, 0.3, 1]] * 3),
        ([[0, 0, 0], [0, 0, 0]], [[1.4, 0.1, 1], [0.1, 1.4, 1]]),
    ],
    ids=["one", "three means", "two covariances"],
)
def test_the_number_of_kinds_and_their_parameters_are_recovered(means, sds):
    random, means, sds = np.random.default_rng(0), np.array(means), np.array(sds)
    shares = special.softmax(-0.5 * np.arange(len(means)))
    kind = random.choice(len(means), 800, p=shares)
    tasks = likelihood(random, random.normal(means[kind], sds[kind]), np.zeros((800, 0)), 0.1)
    mixture = kinds.learn_kinds(tasks, None)[0]
    np.testing.assert_allclose(mixture.means[-1], means, atol=0.2)
    np.testing.assert_allclose(np.linalg.diagonal(mixture.covariances[-1]) ** 0.5, sds, atol=0.15)
    np.testing.assert_allclose(special.softmax(mixture.logits[-1, 0]), shares, atol=0.06)
