"""Quantised weights and activations, within the graph dialect."""
