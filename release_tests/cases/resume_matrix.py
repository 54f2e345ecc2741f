"""Seeded Trainer jobs, each run whole by a stock Trainer and through a fault by ours."""

import functools
from collections.abc import Iterator

from ray_resilience._compat import capabilities
from release_tests.bench import Bench
from release_tests.results import Check
from testbed import resumes, shards
from testbed.journal import Journal


def train(journal: Journal, cases: list[resumes.Case]) -> None:
    for number, case in enumerate(cases):
        resumes.run(journal, number, case)


def run(bench: Bench, seeds: list[int], jobs_per_seed: int) -> Iterator[Check]:
    for seed in seeds:
        job, cases = bench.job(), resumes.seeded_cases(seed, jobs_per_seed)
        job.fit(functools.partial(train, job.journal, cases))
        found = resumes.differences(job.journal, cases)
        observed = "; ".join(found.values()) or f"all {len(cases)}"
        yield Check(f"Seed {seed}: every step is the stock Trainer's, before the fault and after", not found, observed)


def ray_data(bench: Bench) -> Iterator[Check]:
    for loop in (shards.in_a_plain_loop, shards.under_the_trainer):
        for has_row_ids in (False, True) if capabilities.ROW_ID_CHECKPOINTS else (False,):
            counts = shards.rows_kept(bench.job(), loop, has_row_ids)
            title = f"Each row once per pass {loop.__name__.replace('_', ' ')}, by {'ids' if has_row_ids else 'order'}"
            yield Check(title, counts == shards.ONCE_EACH, f"{sum(counts.values())} rows, {len(counts)} distinct")
