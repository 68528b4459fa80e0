"""The converters, one file for each kind of operator. Importing this package registers them."""

from aicomp.importer.ops import (  # noqa: F401
    attention,
    convolution,
    creation,
    indexing,
    layers,
    normalization,
    pointwise,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sorting,
    views,
)
