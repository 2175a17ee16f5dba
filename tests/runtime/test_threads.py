import os
import subprocess
import sys

# On two cores, JAX 0.10 hangs here within a few calls if it has a thread for each core.
SCRIPT = """
import os, jax, numpy as np
from metabayes_jax.runtime.devices import precision

with precision("float64"):
    factors = jax.jit(lambda *matrices: [jax.numpy.linalg.cholesky(m).sum() for m in matrices])
    matrices = [jax.device_put(np.tile(np.eye(24) * k**2, (512, 1, 1))) for k in (1, 2, 3)]
    for _ in range(100):
        assert jax.device_get(factors(*matrices)) == [512 * 24 * k for k in (1, 2, 3)]
assert "PJRT_NPROC" not in os.environ
"""


def test_concurrent_factorisations_do_not_deadlock():
    """In a process of its own, as the tests run JAX with one thread."""
    environment = {k: v for k, v in os.environ.items() if k != "PJRT_NPROC"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, timeout=120, check=True)
