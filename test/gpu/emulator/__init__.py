"""Runs generated GPU kernels on the CPU with NumPy, so that their indexing can be tested without a GPU.

It interprets the "gpu" stage. Each warpgroup is a coroutine, and runs for all blocks at once, with an array element
for each thread. It fails on an access outside a buffer or off its alignment, on a read of shared memory that no barrier
orders after its write, and on a deadlock. Memory that nothing wrote holds NaN.
"""
