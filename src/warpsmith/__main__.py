"""`python -m warpsmith`."""

import sys

from warpsmith.cli import main

if __name__ == "__main__":
    sys.exit(main())
