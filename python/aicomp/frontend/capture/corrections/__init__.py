"""Corrections to TorchDynamo, which does not always do what Python does. Importing a module installs its own."""

from aicomp.frontend.capture.corrections import (
    assumptions,
    cached_functions,
    generators,
    identities,
    language,
    numpy_values,
    repairs,
    tensors,
)

__all__ = [
    "assumptions",
    "cached_functions",
    "generators",
    "identities",
    "language",
    "numpy_values",
    "repairs",
    "tensors",
]
