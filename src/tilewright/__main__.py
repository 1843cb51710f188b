"""`python -m tilewright`."""

import sys

from tilewright.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
