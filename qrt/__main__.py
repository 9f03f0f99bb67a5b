"""`python -m qrt` is the `qrt` command."""

import sys

from qrt.cli import main

if __name__ == "__main__":
    sys.exit(main())
