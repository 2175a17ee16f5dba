"""The sinusoid study: its task families, and a quick run from end to end."""

import numpy as np
import pandas as pd
import pytest

import metabayes_jax as mb
from experiments.sinusoid import runs
from experiments.sinusoid.__main__ import main
from experiments.sinusoid.contenders import CONTENDERS
from experiments.sinusoid.protocols import PROTOCOLS


def test_sinusoids_have_the_published_amplitudes_and_phases():
    tasks = PROTOCOLS["maml"].arrays(0, 500, 8)
    basis = np.stack([np.sin(tasks["x"]), np.cos(tasks["x"])], axis=-1)
    weights = np.linalg.pinv(basis) @ tasks["y"][..., None]
    np.testing.assert_allclose((basis @ weights)[..., 0], tasks["y"], atol=1e-4)
    sine, cosine = weights[..., 0].T
    for values, ends in [
        (np.hypot(sine, cosine), (0.1, 5)),
        (np.arctan2(cosine, sine), (0, np.pi)),
    ]:
        np.testing.assert_allclose([values.min(), values.max()], ends, atol=0.05)


@pytest.mark.parametrize(("name", "rate"), [("MAML", 0.01), ("pooled", 0.0)])
def test_scored_predictions_follow_one_step_on_the_squared_error_of_the_support_rows(name, rate):
    protocol = PROTOCOLS["metasgd"]
    contender, tasks = CONTENDERS[name](protocol), protocol.arrays(0, 2, 24)
    prior = mb.fit(contender.model, mb.Tasks.from_arrays(**tasks), method=contender.method, steps=0)
    names = [f"{layer}_{k}" for layer in ("first", "second", "head") for k in ("weights", "bias")]

    def forward(x, w1, b1, w2, b2, w3, b3):
        first = np.maximum(x[:, None] @ w1 + b1, 0)
        second = np.maximum(first @ w2 + b2, 0)
        return first, second, second @ w3 + b3

    weights, expected = [prior.params[name] for name in names], []
    for x, y in zip(tasks["x"], tasks["y"]):
        first, second, output = forward(x[:5], *weights)
        d3 = 2 * (output - y[:5, None]) / 5
        d2 = d3 @ weights[4].T * (second > 0)
        d1 = d2 @ weights[2].T * (first > 0)
        slopes = [x[None, :5] @ d1, d1.sum(0), first.T @ d2, d2.sum(0), second.T @ d3, d3.sum(0)]
        expected.append(forward(x[20:], *(w - rate * s for w, s in zip(weights, slopes)))[2])
    found = runs._predict(prior, tasks, 5, None)
    np.testing.assert_allclose(found["mean"], np.ravel(expected), atol=1e-5)
    np.testing.assert_array_equal(found["y"], tasks["y"][:, 20:].ravel())


@pytest.mark.slow
def test_quick_run_writes_scores_and_figures(tmp_path):
    main(["--quick", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "quick" / "metasgd.csv", index_col="method")
    assert np.isfinite(table[["mse", "log_loss", "coverage", "seconds", "megabytes"]]).all(
        axis=None
    )
    assert table.loc["features", "mse"] < table.loc["MAML", "mse"] / 2
    assert (tmp_path / "quick" / "sinusoid-fits.png").stat().st_size > 0
