"""The converters, one file for each kind of operator. Importing this package registers them."""

from aicomp.importer.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    indexing,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    resize,
    views,
)
