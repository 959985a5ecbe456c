"""`python -m xstack`."""

import sys

from xstack.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
