"""`python -m metaici` is the `metaici` command."""

import sys

from metaici.cli import main

sys.exit(main())
