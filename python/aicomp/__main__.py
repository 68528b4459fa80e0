"""`python -m aicomp` is the `aicomp` command."""

import sys

from aicomp.tools.cli import main

sys.exit(main())
