import jax
import numpy as np
from scipy import stats

from metabayes_jax.kernels.normal_cdf import normal_cdf


def test_it_equals_scipys_far_into_the_tail_and_has_the_density_as_its_derivative():
    z = np.append(np.linspace(-37, 9, 4001), [0, -np.inf, np.inf, np.nan])
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(normal_cdf)(z), stats.norm.cdf(z), rtol=1e-12)
        slopes = jax.jit(jax.vmap(jax.grad(normal_cdf)))(z[:-3])
    np.testing.assert_allclose(slopes, stats.norm.pdf(z[:-3]), rtol=1e-9)
