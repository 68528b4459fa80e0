"""The graph dialect, and typed Python views of the upstream IR that the passes read and write."""
