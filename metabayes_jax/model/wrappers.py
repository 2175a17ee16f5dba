"""A model under NumPyro's handlers or a decorator is the model that they make of it."""

import inspect
from collections.abc import Callable, Collection

import jax
from numpyro.primitives import Message, Messenger

STARTS_SCAN = "starts a scan"  # among a site's `infer`


class Constants(Messenger):
    """Makes a constant of each site whose value the model sets, as `substitute` does.

    `condition` also marks its sites as observed, so those are named.
    """

    def __init__(self, fn: Callable[..., object], conditioned: Collection[str] = ()) -> None:
        super().__init__(fn)
        self.conditioned = conditioned

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "param") or msg.get("_control_flow_done"):
            return
        is_data = msg.get("is_observed") and msg["name"] not in self.conditioned
        if msg["value"] is not None and not is_data:
            msg["type"] = "constant"


class ScanStarts(Messenger):
    """Marks each site whose value is in the first carry of NumPyro's `scan`."""

    def __init__(self, fn: Callable[..., object]) -> None:
        super().__init__(fn)
        self.sites: list[Message] = []

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            self.sites.append(msg)
        elif msg["type"] == "control_flow" and len(msg["args"]) > 1:
            start = {*map(id, jax.tree.leaves(msg["args"][1]))}
            for site in (site for site in self.sites if id(site["value"]) in start):
                site["infer"][STARTS_SCAN] = True


def parameters_of(model: Callable[..., object]) -> list[inspect.Parameter]:
    """Its own, or those of the one function that it passes `*args` and `**kwargs` on to."""
    found = list(inspect.signature(model).parameters.values())
    if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in found):
        return found
    model = inspect.unwrap(model, stop=lambda wrapper: isinstance(wrapper, Messenger))
    if isinstance(model, Messenger):
        inner = [model.fn]
    elif inspect.isfunction(model):
        inner = [*inspect.getclosurevars(model).nonlocals.values()]
    else:
        inner = []
    wrapped = [fn for fn in inner if callable(fn) and fn is not model]
    return parameters_of(wrapped[0]) if len(wrapped) == 1 else found
