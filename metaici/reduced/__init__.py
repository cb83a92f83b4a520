"""Reduced models with a stability certificate, learned from snapshots of the state (operator inference)."""

from metaici.reduced.basis import POD, pod
from metaici.reduced.fitting import fit_reduced
from metaici.reduced.model import ReducedModel

__all__ = ["POD", "ReducedModel", "fit_reduced", "pod"]
