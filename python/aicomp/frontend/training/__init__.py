"""Calls whose gradients are wanted. Like `capture`, this is imported only when there is something to compile."""
