"""Lets the longest sweeps be thinned out, where there is no time for all of them.

With SWEEP_STRIDE=3 they take every third point, from SWEEP_OFFSET on.
"""

import itertools
import os

STRIDE = int(os.environ.get("SWEEP_STRIDE", "1"))


def points():
    return itertools.count(int(os.environ.get("SWEEP_OFFSET", "0")) % STRIDE, STRIDE)
