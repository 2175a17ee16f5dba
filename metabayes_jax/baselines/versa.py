"""VERSA (Gordon, Bronskill, Bauer, Nowozin and Turner 2019)."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from ..data.tasks import Rows
from ..distributions import each
from ..errors import require_count
from ..fitting.episodes import Episode
from ..fitting.training import Training
from ..methods.abilities import require_variant
from ..methods.episodic import Trainable
from ..methods.predictor import Columns, Predictor, Stack, log_predictive_of_labels
from ..methods.results import Atoms
from ..model import classes
from ..model.program import Program
from ..model.sites import Values
from .encoders import Code, Encoder, EncoderState, Layers, block, emit, perceptron, shortened
from .points import Point, normal_like, to_values

_FLOOR = 1e-4  # of an SD
# Before softplus. An SD that starts small is slow to grow, but large ones make a network diverge.
_FIRST_SD, _FIRST_STANDARDISED_SD = -3.0, 2.0


@dataclass(frozen=True, kw_only=True)
class VERSA(Encoder):
    """A network gives a Gaussian over the task's parameters, trained on its predictions.

    The network takes the mean of the embedded rows. The objective is the log of the predictive
    density of each query row, estimated from `draws` draws; there is no prior and no KL term.

    If the target is categorical and every latent has one entry per class along its first axis,
    each class's entries come from that class's rows alone. One network then serves any number
    of classes, up to the model's.

    Args:
        draws: Draws of the parameters in training.
        test_draws: Draws behind a prediction.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.VERSA(steps=50))
        Prior(VERSA, 17 tasks, 170 rows)
    """

    draws: int = 8
    test_draws: int = 64
    _notes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("draws", self.draws)
        require_count("test_draws", self.test_draws)

    def _trainable(self, program: Program, training: Training) -> Trainable:
        if _classes(program):
            require_variant("VERSA by class", program)
        return super()._trainable(program, training)

    def atoms(self, program: Program, state: EncoderState, belief: Code, key: Array) -> Atoms:
        draws = self.predictor(program, state, belief).draw_alone(key, self.test_draws)
        return Atoms.equal(draws, self.test_draws)

    def predictor(self, program: Program, state: EncoderState, belief: Code) -> Predictor:
        return _VersaPredictor(self, program, state, belief)

    def _loss(self, program: Program, state: EncoderState, episode: Episode, key: Array) -> Array:
        (support, query), (cut, noise) = episode, jax.random.split(key)
        support = support if _classes(program) else shortened(support, cut)
        belief = self.infer(program, state, support, key).belief

        def log_likelihood(shifts: Point) -> Array:
            values = to_values(program, self._point(state, shifts))
            if not _classes(program):
                return program.log_likelihood(values, query.unweighted())
            ((target, fn),) = program.distributions(values, query.columns).items()
            return classes.label_log_probs(_among_present(state, belief, fn).logits, query, target)

        terms = jax.vmap(log_likelihood)(self._shifts(program, state, belief, noise, self.draws))
        predictive = logsumexp(terms, axis=0) - np.log(self.draws)
        return -query.per_row(jnp.sum(query.weights * predictive))

    def _shifts(
        self, program: Program, state: EncoderState, belief: Code, key: Array, n: int
    ) -> Point:
        """`n` draws from the Gaussian, as shifts from the start."""
        start, base = state.weights["start"], state.weights["base"]
        mean, log_sd = (emit(state.weights[name], belief.code) for name in ("mean", "log_sd"))
        if _classes(program):  # labels are arbitrary, so classes share one start
            mean = {k: v + start[k].mean(axis=0) - start[k] for k, v in mean.items()}
        sd = {k: jax.nn.softplus(v + base[k]) + _FLOOR for k, v in log_sd.items()}
        return jax.tree.map(lambda m, s, e: m + s * e, mean, sd, normal_like(key, mean, n))

    def _network(self, random: np.random.Generator, inputs: int) -> Layers:
        width = self.width
        return {"embed": block(random, inputs, width), "read": block(random, width + 1, width)}

    def _outputs(self, program: Program, emitted: Point) -> Layers:
        outputs: Layers = {}
        if _classes(program):
            emitted = {name: array[0] for name, array in emitted.items()}
            outputs["concentration"] = classes.initial_concentration()
        zeros = super()._outputs(program, emitted)["mean"]
        first = _FIRST_STANDARDISED_SD if self._standardises(program) else _FIRST_SD
        base = {name: np.full(np.shape(array), first) for name, array in emitted.items()}
        return outputs | {"mean": zeros, "log_sd": zeros, "base": base}

    def _inputs(self, program: Program, point: Point, rows: Rows) -> Array:
        if not _classes(program):
            return super()._inputs(program, point, rows)
        return jnp.concatenate(self._features(program, point, rows), axis=1, dtype=float)

    def _encode(self, program: Program, network: Layers, inputs: Array, rows: Rows) -> Code:
        embedded = perceptron(network["embed"], inputs)
        if n := _classes(program):
            (target,) = program.targets
            counts, sums = classes.class_sums(embedded, rows, target, n)
            means = sums / jnp.maximum(counts, 1)[:, None]
            scarcity = counts == 0  # class sizes in training are seldom those at test time
        else:
            weighted = jnp.where(rows.real[:, None], rows.weights[:, None] * embedded, 0)
            counts, means = rows.weights.sum(), rows.per_row(weighted.sum(axis=0))
            scarcity = 1 / (1 + counts)
        pooled = jnp.concatenate([means, scarcity[..., None]], axis=-1)
        return Code(perceptron(network["read"], pooled), counts)

    def _standardises(self, program: Program) -> bool:
        # Units of their own would tell the classes apart.
        return super()._standardises(program) and not _classes(program)


class _VersaPredictor(Predictor):
    method: VERSA
    state: EncoderState
    belief: Code

    def draw(self, key: Array, common: Array, n: int) -> Values:
        shifts = self.method._shifts(self.program, self.state, self.belief, key, n)
        return jax.vmap(partial(self.method._values, self.program, self.state))(shifts)

    def predictive(self, columns: Columns, target: str, key: Array) -> tuple[Array, Stack]:
        log_weights, fns = super().predictive(columns, target, key)
        if _classes(self.program):
            fns = each(partial(_among_present, self.state, self.belief), fns)
        return log_weights, fns

    def log_predictive(self, rows: Rows, key: Array) -> Array:
        if _classes(self.program):
            return log_predictive_of_labels(self, rows, key)
        return super().log_predictive(rows, key)


def _classes(program: Program) -> int:
    """The number of classes if each has latents of its own, and otherwise 0."""
    counts = list(classes.class_counts(program).values())
    sites = program.latents.values()
    has_inputs = len(program.model.arguments) > 1
    if len(counts) != 1 or len(program.targets) != 1 or not sites or not has_inputs:
        return 0
    return counts[0] * all(s.shape[:1] == (counts[0],) and not s.constrained for s in sites)


def _among_present(
    state: EncoderState, belief: Code, fn: dist.CategoricalLogits
) -> dist.CategoricalLogits:
    assert belief.counts is not None
    log_probs = classes.class_log_probs(fn.logits, belief.counts, state.weights["concentration"])
    return dist.CategoricalLogits(log_probs)
