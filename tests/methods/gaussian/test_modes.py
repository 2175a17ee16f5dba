"""Posteriors with several modes, against brute force on a grid."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

import metabayes_jax as mb
from experiments.dynamics import twenty_models
from metabayes_jax.api.prior import learned_of

slow = pytest.mark.slow


class Case(NamedTuple):
    """Two normal latents `a` and `b`, and normal noise about `curve(xp, a, b, x)`."""

    curve: Callable
    means: tuple[float, float]
    sds: tuple[float, float]
    noise: float
    inputs: tuple[float, float]

    def model(self, learns_noise=False):
        def model(x, y=None):
            a, b = (numpyro.sample(k, dist.Normal(*p)) for k, *p in zip("ab", self.means, self.sds))
            noise = self.noise
            if learns_noise:
                noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
            numpyro.sample("y", dist.Normal(self.curve(jnp, a, b, x), noise), obs=y)

        return model

    def simulate(self, tasks, rows):
        random = np.random.default_rng(0)
        a, b = random.normal(self.means, self.sds, (tasks, 1, 2)).transpose(2, 0, 1)
        x = random.uniform(*self.inputs, (tasks, rows))
        return x, random.normal(self.curve(np, a, b, x), self.noise)

    def grid(self, points=(1401, 150)):
        """The points, and the log of a cell's area."""
        axes = [m + s * np.linspace(-5, 5, n) for m, s, n in zip(self.means, self.sds, points)]
        a, b = (axis.ravel() for axis in np.meshgrid(*axes, indexing="ij"))
        return a, b, sum(np.log(axis[1] - axis[0]) for axis in axes)

    def squares(self, a, b, x, y):
        return ((self.curve(np, a[:, None], b[:, None], x) - y) ** 2).sum(axis=1)

    def log_joint(self, x, y):
        a, b, cell = self.grid()
        prior = stats.norm(self.means, self.sds).logpdf(np.column_stack([a, b])).sum(axis=1)
        constant = len(x) * np.log(self.noise * np.sqrt(2 * np.pi))
        return a, b, prior + cell - self.squares(a, b, x, y) / (2 * self.noise**2) - constant


def one_compartment(xp, a, b, t):
    """The two rates can swap places (flip-flop)."""
    return 4 * (xp.exp(-xp.exp(a) * t) - xp.exp(-xp.exp(b) * t)) / (xp.exp(b) - xp.exp(a) + 1e-9)


def two_bumps(xp, a, b, x):
    return xp.exp(-((x - a) ** 2)) + xp.exp(-((x - b) ** 2))


WAVE = Case(lambda xp, a, b, x: xp.sin(xp.exp(a) * x + b), (0.6, 0.0), (0.4, 0.7), 0.2, (-5, 5))
CASES = {
    "frequency": WAVE,
    "sign": Case(lambda xp, a, b, x: a**2 * x + b, (0.2, 0.0), (1.0, 1.0), 0.3, (-2, 2)),
    "labels": Case(two_bumps, (-0.3, 0.3), (1.5, 1.5), 0.15, (-4, 4)),
    "flip-flop": Case(one_compartment, (-1.2, -0.4), (0.7, 0.7), 0.15, (0.2, 10)),
}


@pytest.mark.parametrize(
    ("name", "rows", "method"),
    [
        ("frequency", 4, mb.Laplace()),
        *(pytest.param("frequency", rows, mb.Laplace(), marks=slow) for rows in (1, 2, 8)),
        *(pytest.param(name, 8, mb.Laplace(), marks=slow) for name in [*CASES][1:]),
        *(pytest.param(name, 4, mb.Variational(), marks=slow) for name in CASES),
    ],
)
@pytest.mark.filterwarnings("ignore:.*conflict with the prior")
def test_evidence_intervals_draws_and_predictions(name, rows, method):
    case, n = CASES[name], 8
    x, y = case.simulate(n, rows)
    tasks = mb.Tasks.from_arrays(x=x, y=y)
    prior = mb.fit(case.model(), tasks, method=method, steps=0)
    posterior, evidence = prior.adapt(tasks), prior.log_evidence(tasks)
    summary, draws = posterior.summary().query("site == 'a'"), posterior.sample(4000)["a"]
    predicted = posterior.predict(pd.DataFrame({"task": range(n), "x": 3.0}), level=None)
    assert posterior.diagnostics()["converged"].all()
    # A guide stays Gaussian for a task with one mode.
    tolerance = 0.03 if isinstance(method, mb.Laplace) else 0.09
    for i in range(n):
        a, b, joint = case.log_joint(x[i], y[i])
        weights, curve = softmax(joint), case.curve(np, a, b, 3.0)
        assert evidence[i] == pytest.approx(logsumexp(joint), abs=2 * tolerance)
        below = [weights @ (a < summary[end].iloc[i]) for end in ("lower", "upper")]
        assert below == pytest.approx([0.05, 0.95], abs=tolerance)
        below = [weights @ (a < end) for end in np.quantile(draws[:, i], [0.25, 0.5, 0.75])]
        assert below == pytest.approx([0.25, 0.5, 0.75], abs=0.03 + tolerance)
        assert predicted["mean"][i] == pytest.approx(weights @ curve, abs=tolerance)


@slow
def test_update_and_the_pure_functions_weigh_the_modes_too():
    (x,), (y,) = WAVE.simulate(1, 4)
    rows = pd.DataFrame({"task": 0, "x": x, "y": y})
    prior = mb.fit(WAVE.model(), rows, steps=0)
    a, _, joint = WAVE.log_joint(x, y)
    updated = prior.adapt(rows[:2]).update(rows[2:]).summary()
    assert updated["mean"][0] == pytest.approx(softmax(joint) @ a, abs=0.01)

    def evidence(y):
        return prior.functions().adapt({"x": x, "y": y}).log_evidence

    with jax.enable_x64(True):
        values, slopes = jax.device_get(jax.vmap(jax.value_and_grad(evidence))(y[None]))
    moved = [logsumexp(WAVE.log_joint(x, y + step)[2]) for step in 1e-5 * np.eye(4)]
    assert values[0] == pytest.approx(logsumexp(joint), abs=0.03)
    np.testing.assert_allclose(slopes[0], (moved - logsumexp(joint)) / 1e-5, atol=0.1)


@slow
@pytest.mark.parametrize("kind", [mb.Laplace, mb.Variational])
def test_the_fit_maximises_the_evidence_of_all_modes(kind):
    x, y = WAVE.simulate(60, 6)
    vague = WAVE._replace(means=(0.2, 0.5), sds=(0.8, 1.5)).model(learns_noise=True)
    prior = mb.fit(vague, mb.Tasks.from_arrays(x=x, y=y), method=kind(calibrate=False))
    a, b, cell = WAVE.grid((401, 80))
    squares = np.array([WAVE.squares(a, b, *task) for task in zip(x, y)])

    def loss(theta):
        root, noise = np.array([[theta[2], 0], theta[3:5]]), abs(theta[5])
        density = stats.multivariate_normal(theta[:2], root @ root.T).logpdf(np.c_[a, b]) + cell
        each = logsumexp(density - squares / (2 * noise**2), axis=1)
        return x.size * np.log(noise * np.sqrt(2 * np.pi)) - each.sum()

    best = optimize.minimize(loss, [0.6, 0, 0.4, 0, 0.7, 0.2], method="SLSQP", tol=1e-3)
    mean, root = learned_of(prior).state.flat().moments()
    assert prior.info["converged"]
    assert loss([*mean, root[0, 0], *root[1], prior.params["noise"]]) < best.fun + 0.5
    assert prior.info["log_evidence"] == pytest.approx(-best.fun, abs=2)


@slow
def test_a_calibrated_prior_weighs_the_modes_under_all_its_draws():
    x, y = WAVE.simulate(48, 8)
    prior = mb.fit(WAVE.model(learns_noise=True), mb.Tasks.from_arrays(x=x[8:], y=y[8:]))
    evidence = prior.log_evidence(mb.Tasks.from_arrays(x=x[:8, :3], y=y[:8, :3]))
    state, (a, b, cell) = learned_of(prior).state, WAVE.grid((401, 80))
    squares, joint = np.array([WAVE.squares(a, b, *task) for task in zip(x[:8, :3], y[:8, :3])]), []
    for log_weight, mean, root, (log_noise,) in zip(*state.flat(), state.flat_params()):
        density = stats.multivariate_normal(mean, root @ root.T).logpdf(np.c_[a, b]) + cell
        each = logsumexp(density - squares / (2 * np.exp(2 * log_noise)), axis=1)
        joint.append(log_weight + each - 3 * (log_noise + np.log(2 * np.pi) / 2))
    np.testing.assert_allclose(evidence, logsumexp(joint, axis=0), atol=0.06)


@slow
def test_a_learned_prior_picks_one_of_two_mirror_images():
    case, random = (
        CASES["flip-flop"]._replace(means=(-0.5, -0.5), sds=(1.5, 1.5)),
        np.random.default_rng(1),
    )
    a, b, x = *random.normal([[[-1.6]], [[0.2]]], 0.3, (2, 32, 1)), random.uniform(0.2, 10, (32, 8))
    tasks = mb.Tasks.from_arrays(x=x, y=random.normal(case.curve(np, a, b, x), 0.15))
    prior = mb.fit(case.model(learns_noise=True), tasks, method=mb.Laplace(calibrate=False))
    assert sorted(prior.summary()["mean"][:2]) == pytest.approx([a.mean(), b.mean()], abs=0.1)


@slow
def test_attributes_move_the_prior_that_is_searched():
    random = np.random.default_rng(1)
    g = random.normal(size=(32, 1))
    a, b = random.normal(0.6 + 0.3 * g, 0.2), random.normal(0, 0.7, (32, 1))
    x = random.uniform(-5, 5, (32, 8))
    tasks = mb.Tasks.from_arrays(x=x, y=random.normal(WAVE.curve(np, a, b, x), 0.2), g=g + 0 * x)
    method = mb.Laplace(calibrate=False)
    prior = mb.fit(WAVE.model(learns_noise=True), tasks, attributes=["g"], method=method)
    assert prior.params["g:a"] == pytest.approx(0.3, abs=0.07)
    assert prior.log_evidence(tasks).sum() == pytest.approx(prior.info["log_evidence"], abs=1.5)


def mixture_of(k):
    def model(y=None):
        means = numpyro.sample("means", dist.Normal(0.0, 5.0).expand([k]))
        parts = dist.Categorical(logits=jnp.zeros(k)), dist.Normal(means, 0.3)
        numpyro.sample("y", dist.MixtureSameFamily(*parts), obs=y)

    y = np.random.default_rng(0).normal(np.linspace(-4, 4, k).repeat(6), 0.3)
    tasks = mb.Tasks.from_arrays(y=y[None])
    return mb.fit(model, tasks, steps=0, method=mb.Laplace()), tasks


@slow
def test_labels_that_can_swap_share_the_mass_equally():
    prior, tasks = mixture_of(3)
    orders = prior.adapt(tasks).sample(12000)["means"][:, 0].argsort(axis=1)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    np.testing.assert_allclose(counts / 12000, [1 / 6] * 6, atol=0.02)


@slow
def test_more_modes_than_can_be_held_are_reported():
    prior, tasks = mixture_of(5)
    with pytest.warns(mb.MetaBayesWarning, match="more modes than"):
        assert not prior.adapt(tasks).diagnostics()["converged"].any()


def test_a_likelihood_that_is_log_concave_is_not_searched(lines):
    rows = lines().assign(y=lambda d: (d.y > 1) * 1)
    learned = learned_of(mb.fit(mb.Regression("y", family="bernoulli"), rows, steps=0))
    with learned.computing():
        one = learned.tasks(rows).padded(np.arange(1), 8).at(0)
        infer = jax.tree_util.Partial(learned.method.infer, learned.program)
        found = jax.eval_shape(lambda *given: infer(*given), learned.state, one, jax.random.key(0))
    assert found.belief.particles is None and "several modes" not in found.flags


@slow
def test_the_fit_follows_the_funnel_of_a_multilevel_model():
    """At the joint mode `tau` is far too large, and takes the place of the spread of `mu`."""
    example = twenty_models.varying_intercepts, twenty_models.simulate_varying_intercepts
    random = np.random.default_rng(1)
    columns, truth = zip(*(example[1](random, 24) for _ in range(30)))
    tasks = mb.Tasks.from_arrays(**{k: np.stack([x[k] for x in columns]) for k in columns[0]})
    summary = mb.fit(example[0], tasks).summary().set_index("site")
    mu, tau = (np.array([x[name] for x in truth]) for name in ("mu", "tau"))
    assert summary.loc["mu", "sd"] == pytest.approx(mu.std(), rel=0.25)
    assert summary.loc["tau", "mean"] == pytest.approx(tau.mean(), rel=0.35)
