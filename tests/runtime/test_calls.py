"""Small jobs make few compiled calls, and share their code."""

from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import pytest

import metabayes_jax as mb
from metabayes_jax.kernels.axes import mapped
from metabayes_jax.runtime import compilation

LINE = mb.Regression("y", ["x"])


@contextmanager
def signatures():
    """Gives a function that lists the name and signature of each compiled call so far."""
    with mock.patch.object(compilation, "_code", wraps=compilation._code) as spy:
        yield lambda: [(call.args[0][0].__name__, call.args[0]) for call in spy.call_args_list]


@pytest.mark.parametrize("n", [1, 3])
def test_mapped_is_vmap(n):
    def fn(pair, absent):
        return {"product": pair[0] @ pair[1], "constant": 2.0, "absent": absent}

    pair = tuple(np.random.default_rng(n).normal(size=(2, n, 4, 4)))
    found, expected = mapped(fn, pair, None), jax.vmap(fn)(pair, None)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, strict=True), found, expected)


def test_one_task_takes_one_call_to_adapt_and_one_to_predict(lines):
    prior, new = mb.fit(LINE, lines()), lines(1, seed=1)
    prior.adapt(new[:3]).predict(new[3:])
    with signatures() as made:
        prior.adapt(new[:3]).predict(new[3:])
    assert [name for name, _ in made()] == ["_adapt_tasks", "_predict"]


def test_the_folds_and_gaussian_baselines_of_evaluate_share_their_code(lines):
    def programs(**options):
        with signatures() as made:
            mb.evaluate(LINE, lines(24), shots=2, progress=False, **options)
        return len({signature for name, signature in made() if name == "_adapt_tasks"})

    one = programs(folds=2, methods=["mixed model"])
    assert programs(folds=3, methods=["mixed model"]) == one
    assert programs(folds=2, methods=["mixed model", "no pooling"]) == one
