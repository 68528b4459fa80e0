"""Writes a file so that nobody ever finds a part of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Whatever is at the path stays until the new file is whole."""
    draft = path.parent / f".aicomp-{uuid.uuid4().hex}"
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        if error.filename not in (None, str(draft)):
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
