"""Corrections to TorchDynamo, which does not always do what Python does. Importing a module installs its own."""

from aicomp.frontend.capture.corrections import (
    assumptions,
    backward_code,
    cached_functions,
    generators,
    identities,
    language,
    numpy_values,
    repairs,
    savings,
    sets,
    tensors,
)

__all__ = [
    "assumptions",
    "backward_code",
    "cached_functions",
    "generators",
    "identities",
    "language",
    "numpy_values",
    "repairs",
    "savings",
    "sets",
    "tensors",
]
