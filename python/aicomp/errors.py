"""The exceptions that aicomp raises."""


class CompileError(RuntimeError):
    """The model or the IR cannot be compiled."""


class UnsupportedError(CompileError):
    """An operation is valid, but aicomp has no kernel for it."""


class MismatchError(AssertionError):
    """`aicomp.check` found a result that is not eager's. `kernel` is the first that differs, if one was found."""

    def __init__(self, message: str, kernel: object = None) -> None:
        super().__init__(message)
        self.kernel = kernel
