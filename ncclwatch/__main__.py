import sys

from ncclwatch.cli.main import main

sys.exit(main())
