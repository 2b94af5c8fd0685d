"""`python -m memest`."""

import sys

from memest.cli import main

if __name__ == "__main__":
    sys.exit(main())
