"""`python -m qsubclass`"""

import sys

from qsubclass.cli import main

sys.exit(main())
