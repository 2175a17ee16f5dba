"""Waiting for the other processes, for a limited time. JAX's collectives would wait for good."""

import jax

from ..errors import ModelError

PATIENCE_SECONDS = 60.0
_meetings = 0


def wait_for_all() -> None:
    """A process that gives up leaves no trace, so a later meeting of all still succeeds."""
    from jax._src.distributed import global_state  # the coordinator has no public client

    global _meetings
    if (client := global_state.client) is None:
        return
    keys = [f"metabayes/{_meetings}/{index}" for index in range(jax.process_count())]
    client.key_value_set(own := keys[jax.process_index()], "here")
    try:
        for key in keys:
            client.blocking_key_value_get(key, int(1000 * PATIENCE_SECONDS))
    except jax.errors.JaxRuntimeError as error:
        client.key_value_delete(own)
        raise ModelError(
            f"Process {keys.index(key)} of {len(keys)} did not call fit within "
            f"{PATIENCE_SECONDS:.0f} s of this one. Pass joint=False to fit in this process "
            "alone, or joint=True in every process to wait for the slowest."
        ) from error
    _meetings += 1
