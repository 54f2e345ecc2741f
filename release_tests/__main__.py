"""Run the release cases, write their results, and exit non-zero if one misses its threshold."""

import argparse
import dataclasses
import importlib
import shutil
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import yaml

from release_tests import output
from release_tests.results import Check, Figure
from testbed.cluster import Cluster, quiet_environment

CASES_FILE = Path(__file__).with_name("cases.yaml")


def judge(result: Figure | Check, thresholds: dict[str, Any]) -> dict[str, Any]:
    row = dataclasses.asdict(result)
    if isinstance(result, Figure):
        threshold = thresholds.get(result.key)
        row |= {"ratio": result.ratio, "threshold": threshold, "passed": threshold and result.meets(threshold)}
    return row


def run_case(case: dict[str, Any], cluster: Cluster, scratch: Path) -> dict[str, Any]:
    from release_tests.bench import Bench

    rows, thresholds, started = [], case.get("thresholds", {}), time.monotonic()
    try:
        cluster.reset(nodes=2)
        module = importlib.import_module(f"release_tests.cases.{case.get('module', case['name'])}")
        for result in module.run(Bench(cluster, scratch), **case.get("parameters", {})):
            rows.append(judge(result, thresholds))
        if unmeasured := thresholds.keys() - {row.get("key") for row in rows}:
            raise RuntimeError(f"No figure for the thresholds {sorted(unmeasured)}.")
    except Exception as error:
        traceback.print_exc()
        rows.append(judge(Check("The case ran to its end", False, repr(error)[:300]), {}))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return {"name": case["name"], "seconds": round(time.monotonic() - started), "rows": rows}


def main() -> int:
    cases = {case["name"]: case for case in yaml.safe_load(CASES_FILE.read_text())}
    parser = argparse.ArgumentParser(prog="python -m release_tests", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(cases)}")
    parser.add_argument("--output", type=Path, default=Path("release-output"))
    args = parser.parse_args()
    if unknown := set(args.names) - cases.keys():
        parser.error(f"no case is called {', '.join(sorted(unknown))}; choose from {', '.join(cases)}")

    quiet_environment()
    results = []
    with Cluster(nodes=0) as cluster:
        for name in args.names or cases:
            print(f"=== {name}", flush=True)
            results.append(run_case(cases[name], cluster, cluster.scratch / name))
            output.write(results, args.output)
    print(output.markdown(results))
    return int(any(row["passed"] is False for result in results for row in result["rows"]))


if __name__ == "__main__":
    sys.exit(main())
