"""A fitted Gaussian process as a population of tasks, for its summary and its checks."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from ...errors import ModelError
from ...kernels.axes import AnyArray, merge_axes, take, triangular_root
from ...kernels.normal_points import sobol_normal, whitened
from ...model.program import Program, terms_of
from ...model.sites import Values
from ...model.terms import KIND, Estimate
from ...runtime.compilation import jit
from ..population import Draws, Moments, Population, Sampler
from ..results import Atoms
from . import sites
from .components import Coefficients, Modes, Noise, VarianceKinds
from .components.base import Component, Components
from .inputs import Columns
from .levels import level_effects
from .marginal_means import marginal_means
from .prior import ProcessPrior
from .process import Process
from .sampler import sample_task

_DRAWS = 1024
_TASKS = (32, 128)  # the least that stand for the population: without a transform, and with one
_MARGIN = 0.1  # of a point's share of the probability, which is left beyond the furthest


class ProcessPopulation(Population):
    state: ProcessPrior

    def between_tasks(self) -> ProcessPrior:
        """With every weight at its estimate, but for the tasks' mean intercept and slopes; and
        with the learned kinds alone.
        """
        if (prior := self.state).mean_root is not None:
            return prior
        shared = slice(1 + terms_of(self.program).features, None)
        mean, root = map(np.array, prior.projected_weights)
        mean[:, shared], root[:, shared] = mean[:, shared].mean(axis=0), 0.0
        weights = prior.weights._replace(mean=mean, root=root)
        return prior._replace(weights=weights, projection=None, stationary=None)

    def draws(self) -> Atoms:
        """Typical tasks, under each of many quasi-random draws of the prior's own parameters."""
        program, prior = self.program, jax.tree.map(jnp.asarray, self.state)
        (n, size), spread = prior.weights.mean.shape, prior.uncertainty
        width = size + (0 if spread is None else len(spread.root)) + (prior.kinds > 1)
        balanced = prior.mean_root is not None and 4 * width <= _DRAWS  # for exact standard errors
        standard = _balanced(_DRAWS, width) if balanced else sobol_normal(_DRAWS, width, _MARGIN)
        mean, roots = prior.reported_weights
        roots = roots if prior.mean_root is None else prior.mean_root[None]
        # With a triangular root, the leading weights get the most even coordinates.
        errors = standard[:, :size].reshape(n, -1, size) @ triangular_root(roots).mT
        weights = merge_axes(mean[:, None] + errors)

        def typical(draw: AnyArray, weights: AnyArray, standard: AnyArray) -> Values:
            components, phi = take(prior.components, draw), prior.params
            if spread is not None:
                components, phi = sites.split_draw(
                    prior, spread.at(standard[None, : len(spread.root)])[0]
                )
            if prior.kinds > 1:
                components = tuple(_with_kinds_apart(part, standard[-1]) for part in components)
            return _typical_tasks(program, prior, components, phi, weights)

        values = jax.vmap(typical)(np.arange(_DRAWS) * n // _DRAWS, weights, standard[:, size:])
        if prior.kinds > 1:
            values[KIND] = _kind_moments(prior, values["intercept"].shape[1])
        return Atoms(jnp.zeros(values["intercept"].shape), values)

    def expected(self, columns: Columns, target: str, attributes: Array | None) -> Array:
        return marginal_means(self.program, jax.tree.map(jnp.asarray, self.state), columns)

    def draws_are(self) -> Draws:
        return Draws.POSTERIOR if self.state.mean_root is None else Draws.SAMPLING

    def normal_sites(self) -> set[str]:
        linear = {"shared", "effects", "means", "groups", "scale_effects", "box_cox_power"}
        return linear | {"intercept", "slopes"} if self.state.logarithm is None else linear

    def estimates(self) -> Values:
        return sites.estimates(self.program, self.state)

    def has_tails(self) -> bool:
        return self.state.tail is not None

    def moments(self, columns: Columns) -> Moments | None:
        """None for `Curves`, which has a component for each fault that the checks look for."""
        if (terms := terms_of(self.program)).curves:
            return None
        found = jax.device_get(_moments(self.program, self.state, columns))
        return Moments(*found)._replace(correlated=terms.time)

    def sampler(self) -> Sampler:
        terms = terms_of(self.program)
        if terms.curves:
            raise ModelError(
                "Curves has no NumPyro model. Use sample_predictive for joint draws, or fit a "
                "Regression with the same time, attributes and groups."
            )
        if terms.only_serial:
            raise ModelError(
                "With nugget=False a row has no noise of its own, so a NumPyro model cannot "
                "observe it. Fit with nugget=True."
            )
        if terms.noise and any(map(_adds_white_noise, self.state.components)):
            raise ModelError(
                "A NumPyro model has only the model's own noise, and a component adds to that. "
                "Use sample_predictive for joint draws."
            )
        return partial(sample_task, self.program, self.state)


def _adds_white_noise(part: Component) -> bool:
    return type(part).white_noise is not Component.white_noise and not isinstance(part, Noise)


def _typical_tasks(
    program: Program, prior: ProcessPrior, components: Components, phi: AnyArray, weights: AnyArray
) -> Values:
    terms = terms_of(program)
    process, own = Process(terms, components), 1 + terms.features
    kinds = process.find(VarianceKinds)
    size = own + 1 + (process.level_loadings is not None or kinds is not None)
    tasks = _balanced(max(_TASKS[process.box_cox is not None], 4 * size), size)

    def one(standard: Array) -> Values:
        of_kind = process.of_kind(kinds.at_quantile(ndtr(standard[-1]))) if kinds else process
        departure, log_scale = _departure(of_kind, standard)
        coefficients = weights[: own + terms.shared] + jnp.pad(departure, (0, terms.shared))
        log_noise = of_kind.typical_log_noise + log_scale
        return sites.of_task(program, prior, components, coefficients, log_noise)

    values = jax.vmap(one)(jnp.asarray(tasks))
    shared = sites.of_prior(program, prior, components, phi)
    shared |= sites.of_weights(program, prior, weights)
    return values | jax.tree.map(lambda x: jnp.broadcast_to(x, (len(tasks), *x.shape)), shared)


def _departure(process: Process, standard: Array) -> tuple[Array, Array]:
    """Of a task's intercept and slopes from their means; and the log of its scale."""
    (design, root), scale = _own_coefficients(process), process.scale_prior
    log_scale = standard[1] * (0.0 if scale.sd is None else scale.sd)
    found = jnp.exp(scale.power * log_scale) * root @ jnp.delete(standard[: len(root) + 1], 1)
    if (loadings := process.scale_loadings) is not None:
        shifts = scale.shifts(log_scale[None], len(loadings))[0]
        found += design[:, : loadings.shape[1]] @ loadings.T @ shifts
    if (level := process.level_loadings) is not None:
        found += standard[-1] * design @ level
    return found, log_scale


def _with_kinds_apart(part: Component, standard: AnyArray) -> Component:
    """No hyperparameter sets the spread between kinds, so it gets the error of a sample's SD."""
    if not isinstance(part, Modes):
        return part
    factor = jnp.exp(standard / jnp.sqrt(2 * part.kinds.counts.sum()))
    return replace(part, kinds=part.kinds._replace(means=factor * part.kinds.means))


def _kind_moments(prior: ProcessPrior, n: int) -> Estimate:
    """For each draw of the kinds' shares, `n` values with the mean and SD of their indicators."""
    counts = prior.counts
    assert counts is not None
    errors = sobol_normal(_DRAWS, prior.kinds, _MARGIN) / jnp.sqrt(counts)
    shares = jax.nn.softmax(jnp.log(counts) + errors)[:, None]
    return Estimate(shares + jnp.sqrt(shares * (1 - shares)) * (-1.0) ** np.arange(n)[:, None])


def _own_coefficients(process: Process) -> tuple[Array, Array]:
    """What a task's intercept and slopes gain from each of its own coefficients; and a root of
    their covariance, over all kinds of task together.
    """
    root = jnp.asarray(process.get(Coefficients).root)
    if (modes := process.find(Modes)) is None:
        return root, root
    own = modes.own_functions(modes.functions[0], modes.kinds.roots[0, 0])
    pooled = jnp.hstack([root, modes.lines @ modes.pooled_root()])
    return jnp.hstack([root, modes.lines @ own]), triangular_root(pooled)


def _balanced(least: int, size: int) -> np.ndarray:
    """At least so many points, with the exact mean and covariance of a standard normal."""
    half = sobol_normal(2 ** int(least - 1).bit_length() // 2, size, _MARGIN)
    return whitened(np.vstack([half, -half]))


@jit(0)
def _moments(program: Program, prior: ProcessPrior, columns: Columns) -> tuple[Array, ...]:
    """The first fields of `Moments`. The latents are the intercept, the slopes and any noise."""
    terms, (components, weights) = terms_of(program), sites.mean_draw(prior)
    process, unit = Process(terms, components), sites.site_unit(program, prior)
    x, own = process.inputs(columns), 1 + terms.features
    linear = weights[: own + terms.shared]
    typical = sites.of_task(program, prior, components, linear, process.typical_log_noise)
    mean = jnp.append(typical["intercept"], unit * linear[1:own])
    mean = jnp.append(mean, jnp.log(typical["noise"])) if terms.scale_by_task else mean
    mean = jnp.pad(mean, (0, program.size - len(mean)))
    root = jnp.eye(program.size).at[:own, :own].set(unit * process.get(Coefficients).root)
    shift = process.shared_design(x)[:, len(linear) :] @ weights[len(linear) :]
    levels = level_effects(process, weights, prior.levels, x).mean
    shift += (levels * x.linear[:, : terms.moderated]).sum(axis=1)
    errors = process.state_space(x, (terms.noise is None) * process.white_noise(columns))
    variance = unit**2 * ((errors.loading**2).sum(axis=1) + errors.noise)
    return mean, root, shift * unit, jnp.expm1(variance) if terms.log_link else variance
