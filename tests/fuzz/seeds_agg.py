"""Writes seeds for fuzz_agg.c into the folder argv[1]: a line of keys, then one of aggregates."""

import sys
from pathlib import Path

SEEDS = (
    "k\nsum(v), count(*)",
    "k, s, `a b`\navg(d) as mean, SUM(d), min(s), max(V), count(nested)",
    '````, "*"\ncount(distinct s), count(DISTINCT (d)), count(1), count(`1`)',
    "\nfirst(v, true), last(`v,true`), first(s ignore nulls), last_value(d) respect nulls",
    "``, 1\nvar_pop(k), variance(d), stddev(v), stddev_pop(``) as `x``y`",
    "d, a b\n",
)

for number, seed in enumerate(SEEDS):
    (Path(sys.argv[1]) / f"seed-{number}").write_text(seed)
