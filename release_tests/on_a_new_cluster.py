"""Runs a command against a local two-node cluster of this interpreter's environment."""

import argparse
import os
import subprocess
import sys

from testbed.cluster import Cluster, end_with_parent, quiet_environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dashboard", action="store_true", help="for ray job submit; needs ray[default]")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    quiet_environment()
    with Cluster(nodes=2, dashboard=args.dashboard) as cluster:
        environment = {**os.environ, "RAY_API_SERVER_ADDRESS": cluster.dashboard_url or ""}
        return subprocess.run(args.command, env=environment, preexec_fn=end_with_parent).returncode


if __name__ == "__main__":
    sys.exit(main())
