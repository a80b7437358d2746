"""python -m tests.simulation SEED replays one seed; python -m tests.simulation FIRST STOP runs a range."""

import sys
from collections import Counter

from tests.simulation.world import simulate

bounds = [int(argument) for argument in sys.argv[1:]]
if len(bounds) not in (1, 2):
    sys.exit(__doc__)
seeds = range(bounds[0], bounds[1] if len(bounds) == 2 else bounds[0] + 1)
print(f"{len(seeds)} clean:", dict(sum(map(simulate, seeds), Counter())))
