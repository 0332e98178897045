"""Runs the command line as `python -m reverie`."""

import sys

from reverie.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
