from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.navigation import __main__ as study
from experiments.navigation import learning, world

GOAL = np.array([0.3, -0.2])


def steering(gain, goal, log_sd):
    """A linear policy that moves `gain` of the way to `goal`."""
    return {"layers": [(-gain * jnp.eye(2), gain * goal)], "log_sd": jnp.full(2, log_sd)}


def test_standing_still_pays_the_distance_at_every_step():
    paths = world.roll_out(steering(0.0, GOAL, -30.0), GOAL, jax.random.key(0), 3, 100)
    assert float(paths.mean_return()) == pytest.approx(-100 * np.hypot(*GOAL), rel=1e-5)


def test_moves_are_clipped_and_an_episode_ends_at_the_goal():
    paths = world.roll_out(steering(1.0, GOAL, -30.0), GOAL, jax.random.key(0), 3, 100)
    np.testing.assert_allclose(paths.rewards[:3, 0], [-np.hypot(0.2, 0.1), -0.1, 0], atol=1e-6)
    assert paths.running.sum(axis=0).tolist() == [3, 3, 3]


@pytest.mark.slow
def test_the_meta_gradient_includes_how_the_trajectories_depend_on_the_policy():
    """Finite differences draw new trajectories for each policy, so they see the whole effect."""
    settings = learning.Settings(paths=200_000, horizon=4, discount=0.9, memory=1.0)
    key, far = jax.random.key(0), np.array([0.2, -0.45])

    def policy(shift):
        return steering(0.4, jnp.array([shift, 0.0]), -3.0)

    def adapted(shift, settings, sampled_at):
        paths = world.roll_out(policy(sampled_at), far, key, settings.paths, settings.horizon)
        change = learning.update(policy(shift), paths, 1.0, settings)["layers"][0][1]
        return change[0] - policy(shift)["layers"][0][1][0]

    with jax.enable_x64(True):
        value = jax.jit(lambda shift: adapted(shift, settings, shift))
        expected = float(value(0.01) - value(-0.01)) / 0.02
        slope = jax.jit(jax.grad(adapted), static_argnums=1)
        assert float(slope(0.0, settings, 0.0)) == pytest.approx(expected, rel=0.05)
        assert abs(slope(0.0, replace(settings, memory=0.0), 0.0)) < 0.8 * abs(expected)


@pytest.mark.slow
def test_the_quick_study_learns_to_adapt(tmp_path):
    table = study.main(["--quick", "--out", str(tmp_path)])
    assert table.loc["MAML", "1 updates"] > 0.6 * table.loc["MAML", "0 updates"]
    assert table.loc["MAML", "1 updates"] > table.loc["No meta-learning", "1 updates"]
    assert (tmp_path / "returns.csv").exists()
