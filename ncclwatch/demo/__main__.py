"""One rank of a scenario: `torchrun --nproc-per-node=4 -m ncclwatch.demo NAME`."""

import sys

from ncclwatch.demo.catalog import play

play(sys.argv[1])
