"""The code generator that `tile-and-vectorize` drives. It decides nothing."""
