"""Kinds of task: a Gaussian mixture for the scores on the leading modes, by EM.

Attributes move the scores' mean and the kinds' log-odds linearly. Each kind's covariance has an
inverse-Wishart prior about a diagonal matrix, which is learned too. Arrays may have leading axes,
for folds and for starting points.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax, logsumexp, softmax

from ....kernels.axes import take
from ....runtime.devices import agreed

LEADING = 8  # modes in which kinds differ
SIZES = (1, 2, 3, 4, 6, 8)
LEAST_TASKS = 6  # for each kind
_PRIOR_TASKS = 6.0  # the weight of the inverse-Wishart prior
_MEAN_PRECISION, _EFFECT_PRECISION, _LOGIT_PRECISION = 0.25, 4.0, 0.25
_STARTS, _START_STEPS, _MOST_STEPS, _LOGIT_STEPS = 4, 12, 40, 2
_TOLERANCE, _LEAST_GAIN = 0.003, 0.05  # nats per task
_SIGNIFICANT = 1.5  # standard errors


class Likelihood(NamedTuple):
    """Of each task's scores `u`: its logarithm is `linear @ u - u @ precision @ u / 2`.

    Attributes:
        spread: Multiplies the task's departure from the mean of its kind.
        weight: 1 for a task that is learned from, and 0 for one that is held out.
    """

    precision: Float[np.ndarray, "*fold task mode mode"]
    linear: Float[np.ndarray, "*fold task mode"]
    spread: Float[np.ndarray, "*fold task"]
    attributes: Float[np.ndarray, "*fold task attribute"]
    weight: Float[np.ndarray, "*fold task"]


class Posterior(NamedTuple):
    """Of each task's scores in each kind. `log_joint` is of the kind and the task's rows."""

    log_joint: Float[np.ndarray, "*fold kind task"]
    mean: Float[np.ndarray, "*fold kind task mode"]
    covariance: Float[np.ndarray, "*fold kind task mode mode"]

    @property
    def log_evidence(self) -> Float[np.ndarray, "*fold task"]:
        return logsumexp(self.log_joint, axis=-2)


class Mixture(NamedTuple):
    """`effects` and `logits` are as in `Kinds`."""

    means: Float[np.ndarray, "*fold kind mode"]
    covariances: Float[np.ndarray, "*fold kind mode mode"]
    effects: Float[np.ndarray, "*fold attribute mode"]
    logits: Float[np.ndarray, "*fold 1+attribute kind"]

    @classmethod
    def standard(cls, tasks: Likelihood, kinds: int, lead: tuple[int, ...] = ()) -> Self:
        """Kinds that are all alike, with standard normal scores."""
        lead, size = lead + tasks.linear.shape[:-2], tasks.linear.shape[-1]
        n = tasks.attributes.shape[-1]
        covariances = np.broadcast_to(np.eye(size), (*lead, kinds, size, size))
        effects, logits = np.zeros((*lead, n, size)), np.zeros((*lead, 1 + n, kinds))
        return cls(np.zeros((*lead, kinds, size)), covariances, effects, logits)

    @property
    def target(self) -> Float[np.ndarray, "*fold 1 mode mode"]:
        """The diagonal matrix under which the covariances are most likely."""
        precisions = np.linalg.inv(self.covariances).mean(axis=-3, keepdims=True)
        return np.eye(self.means.shape[-1]) / np.diagonal(precisions, axis1=-2, axis2=-1)[..., None]

    def centres(self, tasks: Likelihood) -> Float[np.ndarray, "*fold kind task mode"]:
        return self.means[..., None, :] + (tasks.attributes @ self.effects)[..., None, :, :]

    def log_weights(self, tasks: Likelihood) -> Float[np.ndarray, "*fold kind task"]:
        return log_softmax(_with_intercept(tasks.attributes) @ self.logits, axis=-1).mT

    def log_prior(self) -> Float[np.ndarray, " *fold"]:
        ratio = np.linalg.solve(self.covariances, self.target)
        of_covariances = np.linalg.slogdet(ratio)[1] - np.trace(ratio, axis1=-2, axis2=-1)
        coefficients = np.concatenate([self.means, self.effects], axis=-2)
        squares = (coefficients**2).sum(axis=-1) @ self._precisions
        squares += _LOGIT_PRECISION * (self.logits**2).sum(axis=(-2, -1))
        return (_PRIOR_TASKS * of_covariances.sum(axis=-1) - squares) / 2

    @property
    def _precisions(self) -> np.ndarray:
        """Of the means and then the effects. Attributes share one variance between them."""
        kinds, n = self.means.shape[-2], self.effects.shape[-2]
        return np.repeat([_MEAN_PRECISION, _EFFECT_PRECISION * n], [kinds, n])


def e_step(mixture: Mixture, tasks: Likelihood) -> Posterior:
    centres, variance = mixture.centres(tasks), tasks.spread[..., None, :] ** 2
    precision, linear = tasks.precision[..., None, :, :, :], tasks.linear[..., None, :, :]
    prior = np.linalg.inv(mixture.covariances)[..., None, :, :] / variance[..., None, None]
    covariance = np.linalg.inv(whole := precision + prior)
    log_determinant = np.linalg.slogdet(whole)[1]
    log_determinant += np.linalg.slogdet(mixture.covariances)[1][..., None]
    log_determinant += centres.shape[-1] * np.log(variance)
    score = linear - np.einsum("...ij,...j->...i", precision, centres)
    step = np.einsum("...ij,...j->...i", covariance, score)
    fit = (centres * (linear + score) + score * step).sum(axis=-1)
    return Posterior(
        mixture.log_weights(tasks) + (fit - log_determinant) / 2, centres + step, covariance
    )


def m_step(mixture: Mixture, tasks: Likelihood, found: Posterior) -> Mixture:
    """The means and effects, the covariances, and the logits, each given the others."""
    shares = softmax(found.log_joint, axis=-2) * tasks.weight[..., None, :]
    weights, size = shares / tasks.spread[..., None, :] ** 2, mixture.means.shape[-1]
    mixture = _regressed(mixture, tasks, weights, found.mean)
    residuals = found.mean - mixture.centres(tasks)
    flat = found.covariance.reshape(*found.covariance.shape[:-2], size * size)
    scatter = (weights[..., None, :] @ flat).reshape(mixture.covariances.shape)
    scatter += (weights[..., None] * residuals).mT @ residuals + _PRIOR_TASKS * mixture.target
    covariances = scatter / (shares.sum(axis=-1) + _PRIOR_TASKS)[..., None, None]
    return mixture._replace(covariances=covariances, logits=_logits(mixture.logits, tasks, shares))


def _regressed(
    mixture: Mixture, tasks: Likelihood, weights: np.ndarray, scores: np.ndarray
) -> Mixture:
    """Generalised least squares of the scores on the kind and the attributes."""
    kinds, size = mixture.means.shape[-2:]
    n, precisions = kinds + tasks.attributes.shape[-1], np.linalg.inv(mixture.covariances)
    design = _with_intercept(tasks.attributes)[..., None, :, :]
    placed = np.stack([np.eye(n)[:, [k, *range(kinds, n)]] for k in range(kinds)])
    weighted = (weights[..., None] * design).mT
    gram, moments = placed @ (weighted @ design) @ placed.mT, placed @ (weighted @ scores)
    system = np.einsum("...kab,...kij->...aibj", gram, precisions, optimize=True).reshape(
        -1, n * size, n * size
    )
    system += np.diag(np.repeat(mixture._precisions, size))
    right = (moments @ precisions).sum(axis=-3)
    solved = np.linalg.solve(system, right.reshape(-1, n * size, 1)).reshape(right.shape)
    return mixture._replace(means=solved[..., :kinds, :], effects=solved[..., kinds:, :])


def _logits(logits: np.ndarray, tasks: Likelihood, shares: np.ndarray) -> np.ndarray:
    """Steps of multinomial regression under Böhning's bound on the curvature, so none falls."""
    design = _with_intercept(tasks.attributes)
    weighted = (tasks.weight[..., None] * design).mT
    inverse = np.linalg.inv(weighted @ design / 2 + _LOGIT_PRECISION * np.eye(design.shape[-1]))
    observed = design.mT @ shares.mT
    for _ in range(_LOGIT_STEPS):
        gradient = observed - weighted @ softmax(design @ logits, axis=-1)
        logits = logits + inverse @ (gradient - _LOGIT_PRECISION * logits)
    return logits


def _with_intercept(attributes: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*attributes.shape[:-1], 1)), attributes], axis=-1)


def objective(mixture: Mixture, tasks: Likelihood, found: Posterior) -> Float[np.ndarray, " *fold"]:
    """What EM raises."""
    return (found.log_evidence * tasks.weight).sum(axis=-1) + mixture.log_prior()


def fit_mixture(tasks: Likelihood, kinds: int) -> tuple[Mixture, Posterior]:
    """For each fold."""
    mixture, before = _start(tasks, kinds), -np.inf
    for _ in range(_MOST_STEPS):
        found = e_step(mixture, tasks)
        value = objective(mixture, tasks, found).sum()
        if value < before + _TOLERANCE * tasks.weight.sum():
            return mixture, found
        mixture, before = m_step(mixture, tasks, found), value
    return mixture, e_step(mixture, tasks)


def _start(tasks: Likelihood, kinds: int) -> Mixture:
    """The best of several runs of EM in which the scores keep their posteriors under one kind.

    Such steps invert no matrix for each task. Half of the runs start with kinds that differ in
    their means, and half with kinds that differ in the direction in which they vary.
    """
    found = e_step(Mixture.standard(tasks, 1), tasks)
    if kinds == 1:
        return m_step(Mixture.standard(tasks, 1), tasks, found)
    scores, rng = found.mean[:, 0], np.random.default_rng(0)
    seeds = np.moveaxis(scores[:, rng.integers(scores.shape[1], size=(_STARTS, kinds))], 1, 0)
    lengths, products = (seeds**2).sum(axis=-1, keepdims=True), seeds @ scores.mT
    by_mean = np.arange(_STARTS)[:, None, None, None] % 2 == 0
    log_joint = np.where(by_mean, products - lengths / 2, products**2 / (lengths + 1e-12) / 2)
    mixture = Mixture.standard(tasks, kinds, (_STARTS,))
    flat = found.covariance[:, 0].reshape(*scores.shape[:2], -1)
    variance = tasks.spread[:, None] ** 2
    for _ in range(_START_STEPS):
        mixture = m_step(mixture, tasks, found._replace(log_joint=log_joint))
        precisions = np.linalg.inv(mixture.covariances)
        residuals = found.mean - mixture.centres(tasks)
        squares = ((residuals @ precisions) * residuals).sum(axis=-1)
        squares += precisions.reshape(*precisions.shape[:-2], -1) @ flat.mT
        log_determinant = np.linalg.slogdet(precisions)[1][..., None]
        log_joint = mixture.log_weights(tasks) + (log_determinant - squares / variance) / 2
    best = objective(mixture, tasks, found._replace(log_joint=log_joint)).argmax(axis=0)
    return take(mixture, (best, np.arange(len(best))))


def learn_kinds(tasks: Likelihood, kinds: int | None) -> tuple[Mixture, Posterior, np.ndarray]:
    """Each fold's mixture and posteriors, and what it adds to each held-out task's log-density.

    Unless their number is given, kinds are added while held-out tasks clearly gain.
    """
    best, held_out = Mixture.standard(tasks, 1), 1 - tasks.weight
    standard, gains = e_step(best, tasks).log_evidence, np.zeros(n := held_out.shape[1])
    failures = 0
    for size in [k for k in SIZES if k * LEAST_TASKS <= n] if kinds is None else [kinds]:
        mixture, found = fit_mixture(tasks, size)
        own = ((found.log_evidence - standard) * held_out).sum(axis=0)
        better = own.sum() > 0 if size == 1 else kinds is not None or is_clear_gain(own - gains)
        if agreed(better):
            best, gains, failures = _largest_first(mixture, found), own, 0
        elif (failures := failures + (size > 1)) == 2:
            break
    return best, e_step(best, tasks), gains


def _largest_first(mixture: Mixture, found: Posterior) -> Mixture:
    order = np.argsort(-softmax(found.log_joint, axis=1).sum(axis=2), axis=1, kind="stable")
    means, covariances = take(mixture[:2], (np.arange(len(order))[:, None], order))
    logits = np.take_along_axis(mixture.logits, order[:, None], axis=2)
    return Mixture(means, covariances, mixture.effects, logits)


def is_clear_gain(gains: Float[np.ndarray, " task"]) -> bool:
    return gains.mean() > max(_SIGNIFICANT * gains.std() / len(gains) ** 0.5, _LEAST_GAIN)
