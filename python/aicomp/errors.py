"""The exceptions that aicomp raises."""


class CompileError(RuntimeError):
    """The model or the IR cannot be compiled."""


class UnsupportedError(CompileError):
    """An operation is valid, but aicomp has no kernel for it."""
