"""Bad input gets an error that names its cause, and unusual input is read rightly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import metabayes_jax as mb
from models import counts, line

MODEL = mb.Regression("y", ["x"], noise="shared")
ML = mb.Conjugate(calibrate=False)


def spoilt(frame, column, value):
    frame = frame.astype({column: object if isinstance(value, str) else float})
    frame.loc[7, column] = value
    return frame


@pytest.mark.parametrize("model", [MODEL, line], ids=["regression", "own"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.rename(columns={"x": "X"}), "no column 'x'. Did you mean 'X'"),
        (lambda f: f.drop(columns="y"), "no column 'y'"),
        (lambda f: spoilt(f, "x", "n/a"), r"'x'.*row 7 \(task 1\).*'n/a'"),
        (lambda f: spoilt(f, "y", np.inf), "'y' is infinite in row 7"),
        (lambda f: f.iloc[:0], "no rows"),
        (lambda f: f.assign(y=np.nan), "No rows are left"),
        (lambda f: f.rename(columns={"task": "shop"}), "task="),
        (lambda f: pd.concat([f, f.x], axis=1), "2 columns named 'x'"),
        (lambda f: f.to_numpy(), "DataFrame"),
    ],
)
def test_bad_data(lines, model, spoil, message):
    with pytest.raises(mb.DataError, match=message):
        mb.fit(model, spoil(lines()))


def test_a_target_outside_the_support():
    frame = pd.DataFrame({"task": [1, 1, 2], "exposure": 1.0, "events": [1, 2.5, 0]})
    for model in (counts, mb.Regression("events", family="poisson")):
        with pytest.raises(mb.DataError, match=r"'events' is 2\.5 in row 1.*support"):
            mb.fit(model, frame)


def latent():
    return numpyro.sample("a", dist.Normal())


def column_against_row(x, y=None):
    numpyro.sample("y", dist.Normal(latent() * x[:, None]), obs=y)


def coupled(x, y=None):
    numpyro.sample("y", dist.Normal(latent() * (x - x.mean())), obs=y)


def latent_per_row(x, y=None):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(latent()), obs=y)


def numpy_inside(x, y=None):
    numpyro.sample("y", dist.Normal(latent() * np.sin(x)), obs=y)


def prior_from_data(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(x.mean()))), obs=y)


def no_latents(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.param("a", 0.0) * x), obs=y)


def clipped(x, y=None):
    numpyro.sample("y", dist.Normal(jnp.clip(latent() * x, -50, 50)), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (column_against_row, r"\(n, n\)"),
        (coupled, "other rows"),
        (latent_per_row, "cannot take a latent in each row, and the model has 'a'"),
        (numpy_inside, "jax.numpy"),
        (prior_from_data, "prior of 'a' depends on the column 'x'"),
        (no_latents, "no latents"),
        (clipped, "not linear"),
        ("y ~ x", "NumPyro function"),
    ],
)
def test_bad_models(lines, model, message):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(model, lines(), method=ML)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: mb.Regression("y", family="poison"), "Did you mean 'poisson'"),
        (lambda f: mb.Regression("y", family="binomial"), "trials"),
        (lambda f: mb.Conjugate(components=0), "components"),
        (lambda f: mb.Variational(guide="normal"), "autoguide"),
        (lambda f: mb.fit(MODEL, f, method=mb.Laplace), "instance"),
        (lambda f: mb.fit(MODEL, f, steps=-1), "steps"),
        (lambda f: mb.fit(MODEL, f, steps=0).predict(f, level=90), "between 0 and 1"),
        (lambda f: mb.fit(MODEL, f, steps=0).predict(f, target="z"), "target 'z'"),
        (lambda f: mb.fit(MODEL, f, steps=0).sample(10**10), "limit"),
    ],
)
def test_bad_options(lines, call, message):
    with pytest.raises(mb.ModelError, match=message):
        call(lines())


def test_text_boolean_and_date_columns_match_statsmodels(lines):
    frame, random = lines(), np.random.default_rng(0)
    frame["days"] = random.permutation(96) * 3.0
    frame["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.days, "D")
    frame["colour"], frame["sale"] = (
        random.choice(["red", "blue", "tan"], 96),
        random.random(96) < 0.5,
    )
    frame["y"] += frame.x * 0.5 + frame.days / 100 + (frame.colour == "red") - frame.sale
    model = mb.Regression("y", shared=["colour", "sale", "date"], offset="x", noise="shared")
    prior = mb.fit(model, frame, method=ML)
    peer = smf.mixedlm("I(y - x) ~ colour + sale + days", frame, groups="task").fit(reml=False)
    summary = prior.summary().set_index("site")["mean"]
    assert list(summary.index[:5]) == [
        "intercept",
        "colour[red]",
        "colour[tan]",
        "sale[True]",
        "date",
    ]
    np.testing.assert_allclose(summary[:5], peer.fe_params, rtol=1e-3)
    assert prior.info["log_evidence"] == pytest.approx(peer.llf, abs=1e-4)
    with pytest.raises(mb.DataError, match="'green', not seen in training"):
        prior.predict(frame.assign(colour="green"))


def two_sites(x, y=None, z=None):
    a = latent()
    numpyro.sample("y", dist.Normal(a * x, 1.0), obs=y)
    numpyro.sample("z", dist.Normal(a, 0.5), obs=z)


def test_a_missing_observation_masks_only_its_own_site():
    frame = pd.DataFrame({"task": 0, "x": [2.0, 3.0], "y": [1.0, np.nan], "z": [np.nan, 0.7]})
    posterior = mb.fit(two_sites, frame, steps=0).adapt(frame)
    with pytest.raises(mb.ModelError, match="target="):
        posterior.predict(frame)
    predicted = posterior.predict(frame, target="z", level=None)
    np.testing.assert_allclose(predicted["mean"], (2 * 1.0 + 4 * 0.7) / (1 + 4 + 4))
    assert predicted.log_prob.isna().tolist() == [True, False]


def test_models_that_differ_only_inside_a_jitted_helper_share_no_code():
    def with_table(table):
        look_up = jax.jit(lambda x: jnp.interp(x, jnp.arange(3.0), table))

        def model(x, y=None):
            level = numpyro.sample("level", dist.Normal(0.0, 1.0))
            numpyro.sample("y", dist.Normal(level + look_up(x), 1.0), obs=y)

        return model

    rows = pd.DataFrame({"x": [0.0, 1.0, 2.0], "y": 0.0})
    for table in (np.array([1.0, 2.0, 4.0]), np.array([9.0, 7.0, 5.0])):
        prior = mb.fit(with_table(table), rows, steps=0)
        np.testing.assert_allclose(prior.predict(rows, level=None)["mean"], table, atol=1e-6)


def test_a_sampler_compiles_again_only_if_it_changes(caplog):
    truth = {"y": 3.0}

    def sampler(key):
        return {"y": jnp.full(8, truth["y"])}

    def model(y=None):
        numpyro.sample("y", dist.Normal(numpyro.param("level", 0.0), 1.0), obs=y)

    def learned():
        method = mb.baselines.MAML(rate=0.01, learning_rate=0.3)
        return mb.fit(model, sampler, method=method, steps=300).params["level"]

    assert learned() == pytest.approx(3, abs=0.05)
    with jax.log_compiles():
        learned()
    assert "Finished XLA compilation" not in caplog.text
    truth["y"] = -2.0
    assert learned() == pytest.approx(-2, abs=0.05)


def test_a_changed_initial_value_is_seen():
    written = {}

    def model(y=None):
        level = numpyro.sample("level", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(level + numpyro.param("shift", written["shift"])), obs=y)

    for written["shift"] in (1.0, 7.0):
        prior = mb.fit(model, pd.DataFrame({"y": [0.0, 1.0]}), steps=0)
        assert prior.params["shift"] == written["shift"]
