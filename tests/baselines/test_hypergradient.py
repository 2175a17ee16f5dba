import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metabayes_jax as mb

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 12, 3)), RNG.normal(size=(2, 12))


def loss(part):
    def of(weights, hyper):
        prediction = jnp.tanh(X[part] @ hyper["map"] * weights["gain"]) @ weights["head"]
        return jnp.mean((prediction - Y[part]) ** 2) + hyper["penalty"] * weights["gain"] ** 2

    return of


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_reverse_hg_matches_the_gradient_through_the_unrolled_loop(steps):
    rng = np.random.default_rng(steps)
    hyper = {"map": rng.normal(size=(3, 4)), "penalty": 0.3}
    start = {"head": rng.normal(size=4), "gain": np.float64(0.8)}

    def unrolled(hyper):
        weights = start
        for _ in range(steps):
            slopes = jax.grad(loss(0))(weights, hyper)
            weights = {name: weights[name] - 0.1 * slopes[name] for name in weights}
        return loss(1)(weights, hyper), weights

    with jax.enable_x64(True):
        (value, weights), gradient = jax.jit(jax.value_and_grad(unrolled, has_aux=True))(hyper)
        found = mb.baselines.reverse_hg(loss(0), loss(1), hyper, start, steps=steps, rate=0.1)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves((value, gradient, weights))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


def test_a_converged_descent_gives_the_implicit_gradient_of_ridge():
    def inner(weights, penalty):
        return jnp.mean((X[0] @ weights - Y[0]) ** 2) + penalty * weights @ weights

    def outer(weights, penalty):
        return jnp.mean((X[1] @ weights - Y[1]) ** 2)

    curvature = X[0].T @ X[0] / 12 + 0.5 * np.eye(3)
    weights = np.linalg.solve(curvature, X[0].T @ Y[0] / 12)
    expected = -2 * (X[1] @ weights - Y[1]) @ X[1] @ np.linalg.solve(curvature, weights) / 12
    with jax.enable_x64(True):
        found = mb.baselines.reverse_hg(inner, outer, 0.5, np.zeros(3), steps=300, rate=0.1)
    np.testing.assert_allclose(found.gradient, expected, rtol=1e-9)


def test_a_negative_number_of_steps_is_refused():
    with pytest.raises(mb.ModelError, match="steps"):
        mb.baselines.reverse_hg(loss(0), loss(1), {}, {}, steps=-1, rate=0.1)
