"""The effects of a task's attributes on the means of its latents, and their shrinkage.

Each attribute has, for each latent, a normal prior whose SD is estimated by EM. A label's levels
share it, and so are partially pooled. A number's one effect has in effect a Student-t prior.
"""

from typing import NamedTuple

import numpy as np

from .gaussians import Effects

_GUESS = 0.15  # of an SD, in the pooled fit's units; it counts as one effect seen
FIRST_SD = 0.5


class Attributes(NamedTuple):
    """`design` is `data.attributes.design_matrix`; `levels` is 0 for a number."""

    design: np.ndarray
    levels: tuple[int, ...]

    @property
    def owner(self) -> np.ndarray:
        """The attribute of each column that has an effect to learn."""
        return np.repeat(np.arange(len(self.levels)), np.maximum(self.levels, 1))

    def prior_sd(
        self, effects: np.ndarray, covariance: np.ndarray, shrink_numbers: bool
    ) -> np.ndarray:
        """The M step, from the effects' posterior. Both it and `effects` are (column, latent)."""
        members = self.owner == np.arange(len(self.levels))[:, None]
        squares = members @ (effects**2 + np.diag(covariance).reshape(effects.shape))
        sd = np.sqrt((squares + _GUESS**2) / (members.sum(axis=1, keepdims=True) + 1))
        shrunk = shrink_numbers | (np.array(self.levels) > 0)
        return np.where(shrunk[:, None], sd, np.inf)[self.owner]

    def estimate(
        self, effects: np.ndarray, covariance: np.ndarray, prior_sd: np.ndarray, unit: np.ndarray
    ) -> Effects:
        """In the latents' own units; `unit` is (latent, latent with effects)."""
        n, k = effects.shape
        blocks = covariance.reshape(n, k, n, k)[np.arange(n), :, np.arange(n)]
        sd = np.sqrt(np.einsum("ij,njk,ik->ni", unit, blocks, unit))
        labels = np.searchsorted(self.owner, np.flatnonzero(self.levels))
        unseen = np.einsum("ij,nj,kj->nik", unit, prior_sd[labels] ** 2, unit)
        return Effects((effects @ unit.T)[None], effects @ unit.T, sd, unseen)
