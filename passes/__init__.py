"""The passes. Each takes MLIR and gives MLIR, and lives in the file that has its name. None imports PyTorch."""
