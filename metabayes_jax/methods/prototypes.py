"""Few-shot classification: shared features under Gaussian classes whose centres are unknown."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from ..data.tasks import Rows
from ..errors import ModelError
from ..fitting.episodes import Episode
from ..fitting.outer_loop import Loss
from ..fitting.training import Training
from ..kernels.axes import AnyArray, concatenate
from ..model import classes
from ..model.program import Program
from ..model.sites import Values
from ..model.written import written_gaussian
from .abilities import TABLE, Abilities
from .episodic import Episodic, Trainable, for_compiling
from .predictor import Columns, Predictor, Stack, log_predictive_of_labels
from .results import Adapted, Atoms

_ATOMS = 256
_FLOOR = 1e-6  # of the prior's variance
_FORM = (
    "It needs a site numpyro.deterministic('features', ...) of shape (row, feature), one real "
    "latent of shape (class, feature) for the centres, and one Categorical target whose logits "
    "are minus half the squared distance from the features to each centre."
)


class PrototypePrior(NamedTuple):
    """The Gaussian prior of every centre. `concentration` sets the share of unseen classes."""

    params: Float[Any, " param"]
    mean: Float[AnyArray, " feature"]
    log_sd: Float[AnyArray, " feature"]
    concentration: Float[Any, ""]


class PrototypeBelief(NamedTuple):
    counts: Float[Array, " class"]
    mean: Float[Array, "class feature"]
    variance: Float[Array, "class feature"]


@dataclass(frozen=True, kw_only=True)
class Prototypes(Episodic):
    """Classify by learned features, with the class centres integrated out in closed form.

    The features of a class are `Normal(centre, I)`, and every centre has the same learned
    Gaussian prior. A row's class probabilities follow from each class's share of the rows and
    its posterior predictive density, which is wider for a class with few rows. The model's
    params and the prior are trained to predict the labels of held-out rows.

    The model names its `features`, and has the centres as its only latent. A task may use fewer
    classes than the model has.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> def classifier(x, label=None):
        ...     features = numpyro.deterministic("features", x * numpyro.param("gain", jnp.ones(3)))
        ...     centres = numpyro.sample("centres", dist.Normal(0.0, 1.0).expand([3, 3]))
        ...     logits = features @ centres.T - (centres**2).sum(axis=1) / 2
        ...     numpyro.sample("label", dist.Categorical(logits=logits), obs=label)
        >>> label = np.tile([0, 1, 2], (8, 4))
        >>> tasks = mb.Tasks.from_arrays(x=np.eye(3)[label], label=label)
        >>> mb.fit(classifier, tasks, method=mb.Prototypes(steps=50))
        Prior(Prototypes, 8 tasks, 96 rows)
    """

    @property
    def abilities(self) -> Abilities:
        return TABLE["Prototypes"]

    def _trainable(self, program: Program, training: Training) -> Trainable:
        _require_form(program, training)
        dtype, (site,) = jnp.result_type(float), program.latents.values()
        phi = np.asarray(training.params, dtype)
        written = written_gaussian(program, phi, diagonal=True)
        mean = written.mean.reshape(site.shape).mean(axis=0).astype(dtype)
        log_sd = np.log(written.root.reshape(site.shape).mean(axis=0)).astype(dtype)
        # The params stay separate arrays in training, so that an optimiser can tell the matrices.
        network = program.params.split(phi)
        start = PrototypePrior(network, mean, log_sd, classes.initial_concentration())

        def trained(weights: PrototypePrior) -> PrototypePrior:
            return weights._replace(params=np.asarray(_flat(program, weights.params)))

        loss = Loss(type(self)._loss, (for_compiling(self), program))
        return Trainable(Partial(loss), start, trained)

    def infer(self, program: Program, state: PrototypePrior, rows: Rows, key: Array) -> Adapted:
        features = _features(program, state.params, rows.columns)
        return Adapted(_posterior(program, state, features, rows))

    def atoms(
        self, program: Program, state: PrototypePrior, belief: PrototypeBelief, key: Array
    ) -> Atoms:
        return Atoms.equal(self.predictor(program, state, belief).draw_alone(key, _ATOMS), _ATOMS)

    def predictor(
        self, program: Program, state: PrototypePrior, belief: PrototypeBelief
    ) -> Predictor:
        return _PrototypePredictor(self, program, state, belief)

    def row_cost(self, state: PrototypePrior) -> int:
        return max(state.params.size // 16, 64)

    def _loss(self, program: Program, state: PrototypePrior, episode: Episode, *_: Array) -> Array:
        (target,), n = program.targets, len(episode.support.real)
        rows = concatenate(*episode)
        features = _features(program, _flat(program, state.params), rows.columns)
        support, query = (features[:n], episode.support), (features[n:], episode.query)
        total = jnp.zeros(())
        # The features are nearly all of the cost, so each half also predicts the other.
        for given, (asked, answers) in ((support, query), (query, support)):
            log_probs = _log_probs(state, _posterior(program, state, *given), asked)
            total -= classes.label_log_probs(log_probs, answers, target).sum()
        return rows.per_row(total)


class _PrototypePredictor(Predictor):
    state: PrototypePrior
    belief: PrototypeBelief

    def draw(self, key: Array, common: Array, n: int) -> Values:
        _, mean, variance = self.belief
        noise = jax.random.normal(key, (n, *mean.shape))
        return dict.fromkeys(self.program.latents, mean + jnp.sqrt(variance) * noise)

    def predictive(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        features = _features(self.program, self.state.params, columns)
        log_probs = _log_probs(self.state, self.belief, features)
        return jnp.zeros(1), jax.vmap(dist.discrete.CategoricalLogits)(log_probs[None])

    def log_predictive(self, rows: Rows, key: Array) -> Array:
        return log_predictive_of_labels(self, rows, key)


def _posterior(
    program: Program, state: PrototypePrior, features: Array, rows: Rows
) -> PrototypeBelief:
    (target,), (site,) = program.targets, program.latents.values()
    counts, sums = classes.class_sums(features, rows, target, site.shape[0])
    prior_variance = jnp.exp(2 * state.log_sd) + _FLOOR
    variance = 1 / (1 / prior_variance + counts[:, None])
    mean = variance * (state.mean / prior_variance + sums)
    return PrototypeBelief(counts, mean, variance)


def _log_probs(state: PrototypePrior, belief: PrototypeBelief, features: Array) -> Array:
    """Bayes' rule over the densities `Normal(mean, 1 + variance)`, as (row, class)."""
    # Centred first, since expanding the square cancels digits.
    x, mean = features - state.mean, belief.mean - state.mean
    weight, counts = 1 / (1 + belief.variance), belief.counts
    constant = jnp.sum(jnp.log(weight) - weight * mean**2, axis=1)
    log_density = x @ (weight * mean).T + (constant - x**2 @ weight.T) / 2
    logits = log_density + jnp.log(jnp.maximum(counts, 1))
    return classes.class_log_probs(logits, counts, state.concentration)


def _flat(program: Program, network: Values) -> Array:
    leaves = jax.tree.leaves([network[name] for name in program.params])
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, leaves)])


def _features(program: Program, phi: Array, columns: Columns) -> Array:
    features = classes.features(program, program.params.constrain(phi), columns)
    if features is None:
        raise ModelError(f"Prototypes found no site named 'features'. {_FORM}")
    return features


def _require_form(program: Program, training: Training) -> None:
    """The closed form replaces the written likelihood, so the two must be the same model."""
    counts, sites = classes.class_counts(program), list(program.latents.values())
    if len(counts) != 1 or len(program.targets) != 1 or len(sites) != 1 or sites[0].constrained:
        raise ModelError(f"Prototypes cannot use this model's latents or targets. {_FORM}")
    columns = training.tasks.rows.at(slice(4)).columns
    features = jax.eval_shape(partial(_features, program), training.params, columns)
    if features.ndim != 2 or sites[0].shape != (*counts.values(), features.shape[1]):
        raise ModelError(
            f"Prototypes found features of shape {features.shape[1:]} in a row, and centres of "
            f"shape {sites[0].shape}. {_FORM}"
        )
    centres = np.random.default_rng(0).normal(0, sites[0].shape[1] ** -0.5, sites[0].shape)
    written, assumed = _written_and_assumed(program, training.params, centres, columns)
    if not np.allclose(written, assumed, atol=1e-3):
        raise ModelError(f"Prototypes cannot use this model's logits. {_FORM}")


@partial(jax.jit, static_argnums=0)
def _written_and_assumed(
    program: Program, phi: Array, centres: Array, columns: Columns
) -> tuple[Array, Array]:
    values = program.params.constrain(phi) | dict.fromkeys(program.latents, centres)
    (written,) = program.distributions(values, columns).values()
    logits = _features(program, phi, columns) @ centres.T - jnp.sum(centres**2, axis=1) / 2
    return written.probs, jax.nn.softmax(logits)
