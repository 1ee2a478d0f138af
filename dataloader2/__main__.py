"""`python -m dataloader2`."""

import sys

from dataloader2._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
