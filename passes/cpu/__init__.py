"""Tiling, vectorisation and the calling convention for CPUs."""
