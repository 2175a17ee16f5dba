"""Compiled code is released before it fills the memory mappings that Linux allows."""

import subprocess
import sys

import pytest

# In a process of its own, since the other tests share their compiled code.
SCRIPT = """
import jax, jax.numpy as jnp
from metabayes_jax.runtime import compilation

def mappings():
    return len(open("/proc/self/maps").readlines())

function = jax.jit(lambda x: jnp.sin(x).cumsum())
function(jnp.ones(1))
start = mappings()
for size in range(2, 22):
    function(jnp.ones(size))
full = mappings()
compilation.release_old_code()
assert mappings() >= full > start + 40
compilation._MOST_MAPPED = 0
compilation.release_old_code()
assert mappings() < (start + full) / 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_code_is_kept_until_the_limit_is_near():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
