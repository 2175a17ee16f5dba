"""The user's NumPyro model with the learned prior in place of the written one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers

from ..data.table import Table
from ..distributions import corrected
from ..errors import DataError, ModelError
from ..model.program import Values
from ..tabular.design import Design
from ..tabular.regression import CONTINUOUS
from .learned import Learned


def numpyro_model(learned: Learned) -> Callable[..., Any]:
    program, schema = learned.program, learned.schema
    sample_prior = learned.method.sample_prior(program, learned.state)
    if sample_prior is None:
        raise ModelError(f"{type(learned.method).__name__} learns no prior to put in a model.")

    def sample_sites() -> Values:
        drawn, phi = sample_prior(), jnp.asarray(learned.state["params"], float)
        return (
            program.shared(phi) | drawn if isinstance(drawn, dict) else program.values(drawn, phi)
        )

    if isinstance(schema, Design):
        return partial(_regression, learned, sample_sites)

    def model(*args: Any, **kwargs: Any) -> Any:
        values = sample_sites()
        # Reparametrising drops the written priors; substituting would keep them in the density.
        fixed = {name: lambda name, fn, obs: (None, values[name]) for name in program.latents}
        params = {name: values[name] for name in program.params}
        with (
            handlers.block(hide=list(params)),
            handlers.substitute(data=params),
            handlers.reparam(config=fixed),
        ):
            return program.model(*args, **kwargs)

    return model


def _regression(learned: Learned, sample_sites: Callable[[], Values], /, **columns: Any) -> None:
    """A `Regression` on columns as the user has them, reporting in the user's units."""
    schema, values = learned.schema, sample_sites()
    assert isinstance(schema, Design)
    target, raw = schema.model.target, dict[Any, Any]()
    for name in (name for names in schema.sources.values() for name in names):
        if (column := columns.get(name)) is None:
            if name != target:
                raise DataError(f"Pass the column {name!r} to the model, by name.")
        elif isinstance(column, jax.Array):
            raw[name] = column
        else:
            raw[name] = schema.read(table := Table.of(pd.DataFrame({name: column}), None), name)
            if np.isnan(raw[name]).any():
                raise DataError(f"Drop the rows with {schema.cause(table, [name])} first.")
    observed, n = raw.get(target), max((len(column) for column in raw.values()), default=1)
    encoded = schema.encode({target: np.zeros(n)} | raw)
    fn = learned.program.distributions(values, jax.tree.map(jnp.asarray, encoded))["y"]
    fn = corrected(fn).expand([n])
    if schema.model.family in CONTINUOUS:
        fn = dist.TransformedDistribution(fn, dist.transforms.AffineTransform(*schema.units()))
    elif observed is not None:
        observed = observed.astype(int)
    shared = schema.shared_names(learned.program.params)
    for name, value in schema.report(values).items():
        if name not in shared:
            numpyro.deterministic(name, value)
    numpyro.sample(str(target), fn, obs=observed)
