"""A row's weight counts as so many copies of the row, in adaptation and in the search's loss."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax import baselines
from metabayes_jax.api.prior import learned_of
from metabayes_jax.data.tasks import Rows
from metabayes_jax.fitting.episodes import Episode
from metabayes_jax.methods.episodic import _query_losses

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        pytest.param(baselines.MAML(steps=50), 1e-3, marks=pytest.mark.ci),
        (baselines.Amortised(steps=50), 1e-3),
        (baselines.PLATIPUS(steps=50), 1e-3),
        (baselines.VERSA(steps=50, width=8), 1e-3),
        (baselines.Attentive(steps=50, width=8), 1e-3),
        (baselines.Recurrent(steps=50, width=8), 0.2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_weight_adapts_as_repeated_rows_do(method, tolerance):
    random, task = np.random.default_rng(0), np.arange(12).repeat(8)
    x = np.tile(np.arange(8.0), 12)
    y = 2 * random.normal(size=12)[task] + 0.5 * x + 0.3 * random.normal(size=96)
    table = pd.DataFrame({"task": task, "x": x, "y": y, "w": 1 + x % 2})
    prior = mb.fit(mb.Regression("y", ["x"], weights="w"), table, method=method)
    given = pd.DataFrame({"x": [0.0, 3, 6], "y": [2, 3.4, 5.1], "w": [5.0, 1, 9]})
    repeated = given.loc[given.index.repeat(given["w"])].assign(w=1.0)
    found, right = (prior.adapt(rows).predict(given[["x"]])["mean"] for rows in (given, repeated))
    np.testing.assert_allclose(found, right, atol=tolerance)


def classifier(x, label=None):
    features = numpyro.deterministic("features", x * numpyro.param("gain", jnp.ones(2)))
    centres = numpyro.sample("centres", dist.Normal(0.0, 1.0).expand([20, 2]))
    logits = features @ centres.T - (centres**2).sum(axis=1) / 2
    numpyro.sample("label", dist.Categorical(logits=logits), obs=label)


@pytest.mark.parametrize("method", [mb.Prototypes(steps=0), baselines.VERSA(steps=0, width=8)])
def test_the_search_scores_a_classifier_by_its_predictions(method):
    label = np.tile(np.int32([0, 1]), (8, 6))
    x = np.random.default_rng(0).normal(2 * np.eye(2)[label] - 1, 0.5).astype("float32")
    prior = mb.fit(classifier, mb.Tasks.from_arrays(x=x, label=label), method=method)
    parts = [{"x": x[:1, rows], "label": label[:1, rows]} for rows in (np.s_[:4], np.s_[4:])]
    given, asked = (mb.Tasks.from_arrays(**part) for part in parts)
    episode = Episode(*(Rows(part, {"label": part["label"] >= 0}) for part in parts))
    learned = learned_of(prior)
    loss = jax.device_get(_query_losses(method, learned.program, learned.state, episode)).item()
    assert loss == pytest.approx(-prior.adapt(given).predict(asked)["log_prob"].mean(), abs=0.02)


def test_versa_learns_class_frequencies_without_inputs():
    def frequencies(label=None):
        logits = numpyro.sample("logits", dist.Normal(0.0, 2.0).expand([3]))
        numpyro.sample("label", dist.Categorical(logits=logits), obs=label)

    random = np.random.default_rng(0)
    label = (np.arange(60)[:, None] + (random.random((60, 15)) < 0.1)) % 3
    method = baselines.VERSA(steps=200, width=8)
    prior = mb.fit(frequencies, mb.Tasks.from_arrays(label=label), method=method)
    rows = pd.DataFrame({"label": [2] * 5})
    assert prior.adapt(rows).predict(rows)["log_prob"].mean() > np.log(0.7)
