"""Families and models of a user's own."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.model.function import Arguments
from metabayes_jax.model.protocol import Model
from metabayes_jax.tabular.families import FAMILIES, Family


def normal(predictor, noise, trials):
    return dist.Normal(predictor, jnp.sqrt(noise() * noise()))


def shifted(predictor, noise, trials):
    return dist.Normal(predictor + numpyro.param("x", 0.0), noise())


def written(family, frame, monkeypatch, **options):
    monkeypatch.setitem(FAMILIES, "own", family)
    return mb.fit(mb.Regression("y", ["x"], family="own", **options), frame, steps=0)


def test_a_family_gives_its_density_and_is_told_the_target_in_its_own_units(lines, monkeypatch):
    frame = lines().assign(y=lambda frame: frame.y + 150)
    family = Family(normal, "identity", "over 100", lambda y, upper: y > 100)
    own = written(family, frame, monkeypatch, noise="shared")
    known = mb.fit(mb.Regression("y", ["x"], noise="shared"), frame, steps=0)
    pd.testing.assert_series_equal(own.log_evidence(frame), known.log_evidence(frame))
    with pytest.raises(mb.DataError, match=r"is 99.*needs over 100"):
        own.adapt(frame.assign(y=99.0))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Family(shifted, "identity"), "'x' names one of the model's own terms"),
        (Family(normal, "Log"), "Did you mean 'log'"),
        (Family(normal, "logit", trials=True), "family='own' and trials="),
    ],
)
def test_a_familys_mistakes_are_named(lines, monkeypatch, family, message):
    with pytest.raises(mb.ModelError, match=message):
        written(family, lines(), monkeypatch)


def test_a_family_changed_since_the_fit_is_noticed(lines, monkeypatch, tmp_path):
    written(Family(normal, "identity"), lines(), monkeypatch).save(tmp_path / "p")
    mb.load(tmp_path / "p")
    FAMILIES["own"] = Family(lambda mean, *rest: normal(2 * mean, *rest), "identity")
    with pytest.warns(mb.MetaBayesWarning, match="no longer computes"):
        mb.load(tmp_path / "p")


@dataclass(frozen=True)
class Level(Model):
    target: str

    def __call__(self, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal()), 1.0), obs=y)

    def bind(self, table, columns):
        return Arguments.learn(self, table, {"y": self.target})

    def restore(self, saved):
        return Arguments(self, **saved)

    def describe(self):
        return {"name": "Level", "options": vars(self)}


def test_a_model_that_describes_itself_loads_only_with_the_same_options(lines, tmp_path):
    frame, path = lines(3, 1), tmp_path / "p"
    mb.fit(Level("x"), frame, steps=0).save(path)
    found = mb.load(path, model=Level("x")).log_evidence(frame)
    np.testing.assert_allclose(found, stats.norm(0, 2**0.5).logpdf(frame.x))
    for model, message in ((None, "model="), (Level("y"), "another model")):
        with pytest.raises(mb.ModelError, match=message):
            mb.load(path, model=model)


def test_a_subclass_of_regression_loads(lines, tmp_path):
    @dataclass(frozen=True)
    class Labelled(mb.Regression):
        label: str = ""

    model = Labelled("y", ["x"], label="mine", noise="shared")
    mb.fit(model, lines(), steps=0).save(tmp_path / "p")
    assert mb.load(tmp_path / "p", model=model).model is model
    assert mb.load(tmp_path / "p").model == mb.Regression("y", ["x"], noise="shared")
