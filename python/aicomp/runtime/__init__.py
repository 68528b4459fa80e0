"""Loads and calls compiled programs. Nothing here imports PyTorch or MLIR."""
