"""Each kind of inference, on one task under a mixture with a tail, against the closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

from metabayes_jax.data.tasks import Rows
from metabayes_jax.fitting.gaussians import Gaussians
from metabayes_jax.kernels.axes import take
from metabayes_jax.methods.gaussian.inference import exact, laplace, variational
from metabayes_jax.methods.gaussian.prior import GaussianPrior, join
from metabayes_jax.model.likelihood import likelihood_table, task_log_likelihood, task_statistics
from metabayes_jax.model.program import Program
from metabayes_jax.model.structure import linear_structure

X, Y = np.array([-1.0, 0.5, 2.0, 9.0]), np.array([0.2, 1.1, 2.5, 99.0])
ROWS = Rows({"x": X, "y": Y}, {"y": np.array([True, True, True, False])})
DESIGN, SEEN = np.column_stack([np.ones(3), X[:3]]), Y[:3]
RANDOM = np.random.default_rng(0)
FLAT = Gaussians(
    np.log(softmax(RANDOM.normal(size=7))),
    RANDOM.normal(size=(7, 2)),
    np.eye(2) + np.tril(RANDOM.normal(0, 0.3, (7, 2, 2))),
)
LOG_NOISE = np.array([[-0.5], [0.0], [0.4]])  # of three draws, each of two components
PRIOR = GaussianPrior(
    np.array([0.1]),
    jax.tree.map(lambda x: x[:6].reshape(3, 2, *x.shape[1:]), FLAT),
    take(FLAT, slice(6, None)),
    LOG_NOISE,
)


def line(x, y=None):
    b = numpyro.sample("b", dist.Normal(jnp.zeros(2), 1.0))
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(b[0] + b[1] * x, noise), obs=y)


def closed_form():
    """Each Gaussian's joint log-weight, and its posterior mean."""
    for log_weight, mean, root, log_noise in zip(*FLAT, [*LOG_NOISE.repeat(2), 0.1]):
        cross = root @ root.T @ DESIGN.T
        covariance = DESIGN @ cross + np.exp(2 * log_noise) * np.eye(3)
        density = stats.multivariate_normal(DESIGN @ mean, covariance).logpdf(SEEN)
        yield log_weight + density, mean + cross @ np.linalg.solve(covariance, SEEN - DESIGN @ mean)


def by_svi(program, prior, rows):
    svi = variational.GuideFit(None, None, 20)
    return variational.posterior(svi, program, prior, rows, jax.random.key(0))


@pytest.mark.parametrize("posterior", [exact.posterior, laplace.posterior, by_svi])
def test_weights_means_and_evidence(posterior):
    with jax.enable_x64(True):
        program = Program(line, {"x": (), "y": ()})
        found = jax.device_get(jax.jit(posterior, static_argnums=0)(program, PRIOR, ROWS))
    joint, means = map(np.array, zip(*closed_form()))
    flat = join(found.belief.body, found.belief.tails)
    assert found.log_evidence == pytest.approx(logsumexp(joint), abs=1e-3)
    np.testing.assert_allclose(np.exp(flat.log_weights).ravel(), softmax(joint), atol=1e-3)
    np.testing.assert_allclose(flat.mean.reshape(7, 2), means, atol=1e-3)


def test_the_three_forms_of_a_tasks_likelihood_agree():
    b, phi = np.array([0.4, 0.9]), np.array([-0.3])
    with jax.enable_x64(True):
        program, one = Program(line, {"x": (), "y": ()}), ROWS.at(None)
        gram, _, constant, *_ = task_statistics(program, linear_structure(program), 0 * b, phi, one)
        found = [
            float(task_log_likelihood(program, program.values(b, phi), ROWS)),
            float(constant[0] - np.append(b, 1) @ gram[..., 0] @ np.append(b, 1) / 2),
            float(likelihood_table(program, {"b": b[None]}, phi, one)[0, 0]),
        ]
    np.testing.assert_allclose(found, stats.norm(DESIGN @ b, np.exp(-0.3)).logpdf(SEEN).sum())
