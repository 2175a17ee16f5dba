import jax
import numpy as np
import pytest

from metabayes_jax.methods.process.joint_draws import _blocks


@pytest.mark.parametrize(("members", "n"), [(1, 7), (8, 100), (9, 4)])
def test_every_draw_has_its_own_place_in_a_block_of_its_member(members, n):
    random, blocks = np.random.default_rng(0), jax.jit(_blocks, static_argnums=1)
    for concentration in np.repeat([0.05, 1, 50], 10):
        chosen = random.choice(members, n, p=random.dirichlet([concentration] * members))
        of_block, draws, places = jax.device_get(blocks(chosen, members))
        np.testing.assert_array_equal(draws.ravel()[places], range(n))
        np.testing.assert_array_equal(of_block[places // draws.shape[1]], chosen)
