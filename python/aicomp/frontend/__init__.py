"""From a Python call to compiled code, and back to Python values.

`capture` turns a call into a graph, and is imported only when there is something to compile. The modules here
decide whether compiled code applies, and run it.
"""
