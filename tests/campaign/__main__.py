"""Runs every test in full. See docs/testing.md."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).parents[2]

SCHEDULES = 250_000
CORES = os.cpu_count() or 1

WITH_SERVERS = ["-m", "tests.services.run", "--", sys.executable]
#: A whole sweep can take ten minutes beside the other workers.
SUITE = ["-m", "pytest", "-q", "-n", "auto", "--timeout=1500"]

#: The arguments for Python that run each part.
PARTS = {
    "suite": [*WITH_SERVERS, *SUITE, "--ignore=tests/campaign"],
    "power": ["-m", "pytest", "-q", "tests/campaign/power"],
    "model": ["-m", "pytest", "-q", "tests/campaign/stateful"],
    "fuzz": ["-m", "pytest", "-q", "tests/campaign/fuzz"],
    "simulation": ["-m", "tests.simulation", "--schedules", str(SCHEDULES), "--jobs", str(CORES)],
}


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    # As in CI, a test that lacks root or a tool fails: a campaign must not pass by skipping.
    settings = {"SAGA_TEST_TIER": "campaign", "SAGA_TEST_SEED": str(arguments.seed), "CI": "true"}
    results = {}
    for part in arguments.parts or PARTS:
        print(f"\n== {part}", flush=True)
        began, command = time.monotonic(), [sys.executable, *PARTS[part]]
        if part == "simulation":
            command += ["--first", str(SCHEDULES * arguments.seed)]
        code = subprocess.run(command, cwd=PROJECT, env=os.environ | settings).returncode
        results[part] = code, time.monotonic() - began
    print()
    for part, (code, seconds) in results.items():
        print(f"{part}: {'FAILED' if code else 'passed'} in {seconds:.0f} s")
    return any(code for code, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
