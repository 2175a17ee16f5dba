"""Prototypes and VERSA as few-shot classifiers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

import metabayes_jax as mb

CLASSES, PRIOR_MEAN, PRIOR_SD = 6, 0.5, 2.0


def clusters(x, label=None, *, site="features", sign=-1.0, width=2):
    mix = numpyro.param("mix", np.eye(4)[:, [0, 2]])
    features = numpyro.deterministic(site, x @ mix)
    prior = dist.Normal(PRIOR_MEAN, PRIOR_SD).expand([CLASSES, width])
    centres = numpyro.sample("centres", prior)[:, :2]
    logits = sign * jnp.sum((features[:, None] - centres) ** 2, axis=-1) / 2
    numpyro.sample("label", dist.Categorical(logits=logits), obs=label)


def task(key, ways=4, each=3):
    """Classes differ in the first two columns. The model starts by reading a useless one."""
    first, second = jax.random.split(key)
    label = jnp.tile(jnp.arange(ways), each)
    centres = jax.random.normal(first, (ways, 4)) * np.array([8.0, 8.0, 0.0, 0.0])
    return {"x": centres[label] + jax.random.normal(second, (len(label), 4)), "label": label}


def split(ways, n=64):
    keys = jax.random.split(jax.random.key(99), n)
    tasks = jax.device_get(jax.jit(jax.vmap(partial(task, ways=ways, each=3)))(keys))
    parts = (slice(ways), slice(ways, None))
    return [mb.Tasks.from_arrays(**{k: v[:, part] for k, v in tasks.items()}) for part in parts]


def probabilities(frame):
    return frame[[f"p_{i}" for i in range(CLASSES)]].to_numpy()


OPTIONS = {"shots": 4, "queries": 8, "tasks_per_step": 16}
PROTOTYPES = mb.Prototypes(learning_rate=0.03, **OPTIONS)


@pytest.fixture(scope="module")
def written():
    return mb.fit(clusters, task, method=PROTOTYPES, steps=0)


@pytest.fixture(scope="module", params=["Prototypes", "VERSA"])
def trained(request):
    if request.param == "Prototypes":
        return mb.fit(clusters, task, method=PROTOTYPES, steps=400)
    method = mb.baselines.VERSA(width=32, learning_rate=0.01, **OPTIONS)
    return mb.fit(clusters, task, method=method, steps=1500)


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 2, 3, 4, 5], [1, 1, 4, 1]])
def test_class_probabilities_are_ratios_of_joint_gaussian_densities(written, labels):
    random, labels = np.random.default_rng(0), np.array(labels)
    x, asked = random.normal(0, 2, (len(labels), 4)), random.normal(0, 2, (5, 4))
    posterior = written.adapt(mb.Tasks.from_arrays(x=[x], label=[labels]))
    found = probabilities(posterior.predict(mb.Tasks.from_arrays(x=[asked])))

    def log_joint(rows):
        n = len(rows)
        joint = multivariate_normal(np.full(n, PRIOR_MEAN), np.eye(n) + PRIOR_SD**2)
        return sum(joint.logpdf(rows[:, column]) for column in (0, 2))

    present, counts = np.unique(labels, return_counts=True)
    own = [x[labels == c] for c in present]
    ratios = [[log_joint(np.vstack([rows, q])) - log_joint(rows) for rows in own] for q in asked]
    absent = CLASSES - len(present)
    share = 0.01 / (0.01 + len(labels)) * bool(absent)
    expected = np.full((5, CLASSES), share / max(absent, 1))
    expected[:, present] = (1 - share) * softmax(ratios + np.log(counts), axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-3)


def test_draws_of_the_centres_follow_the_conjugate_posterior(written):
    rows = mb.Tasks.from_arrays(x=[np.full((3, 4), 4.0)], label=[np.array([0, 0, 1])])
    draws = written.adapt(rows).sample(4000, seed=0)["centres"][:, 0, :3, 0]
    variance = 1 / (PRIOR_SD**-2 + np.array([2, 1, 0]))
    mean = variance * (PRIOR_MEAN / PRIOR_SD**2 + np.array([8, 4, 0]))
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.1)
    np.testing.assert_allclose(draws.var(axis=0), variance, rtol=0.1)


@pytest.mark.parametrize("ways", [2, 6])
def test_training_on_four_classes_serves_other_numbers(written, trained, ways):
    support, query = split(ways)
    before, after = (probabilities(p.adapt(support).predict(query)) for p in (written, trained))
    right = [np.mean(p.argmax(axis=1) == query.columns["label"]) for p in (before, after)]
    np.testing.assert_allclose(after.sum(axis=1), 1, atol=1e-5)
    assert right[1] > max(0.88, right[0] + 0.04)
    assert abs(after.max(axis=1).mean() - right[1]) < 0.06


def test_a_query_row_is_classified_alone_and_labels_are_arbitrary(trained):
    support, query = split(6)
    x, label = (support.columns[name].reshape(64, 6, -1) for name in ("x", "label"))
    asked = query.columns["x"].reshape(64, 12, 4)
    found = probabilities(trained.adapt(support).predict(query)).reshape(64, 12, -1)
    renamed = trained.adapt(mb.Tasks.from_arrays(x=x, label=5 - label[..., 0]))
    asked = np.concatenate([asked[:, :1], 10 - asked[:, 1:]], axis=1)
    other = probabilities(renamed.predict(mb.Tasks.from_arrays(x=asked))).reshape(64, 12, -1)
    # VERSA's draws differ from class to class.
    tolerance = 1e-4 if isinstance(trained.method, mb.Prototypes) else 0.02
    assert np.abs(found[:, 0] - other[:, 0, ::-1]).mean() < tolerance


def test_a_saved_classifier_predicts_the_same_and_starts_uniform(trained, tmp_path):
    support, query = split(6)
    trained.save(tmp_path / "prior.safetensors")
    loaded = mb.load(tmp_path / "prior.safetensors", model=clusters)
    assert loaded.adapt(support).predict(query).equals(trained.adapt(support).predict(query))
    np.testing.assert_allclose(probabilities(loaded.predict(query)), 1 / CLASSES, atol=1e-6)


def test_joint_draws_of_labels_are_mostly_right(trained):
    support, query = split(6, n=4)
    draws = trained.adapt(support).sample_predictive(query, 50, seed=0)
    assert draws.shape == (50, 48)
    assert np.mean(draws == query.columns["label"]) > 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [({"site": "h"}, "no site named"), ({"sign": 1.0}, "logits"), ({"width": 3}, r"\(6, 3\)")],
)
def test_prototypes_refuses_a_model_that_is_not_its_own(change, message):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(partial(clusters, **change), split(2)[0], method=PROTOTYPES)
