"""Fuzz each parser with atheris, in a process of its own, under a time and a memory cap.

An input that fails is saved in `fuzz/findings`, from where `tests/wire/test_fuzz_findings.py` replays it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz.seeds import SEEDS

FINDINGS = Path(__file__).with_name("findings")
SECONDS_PER_INPUT = 10
LONGEST_INPUT = 16384


def fuzz(name, options):
    """Returns whether the target came through."""
    with tempfile.TemporaryDirectory(prefix="compat-fuzz-") as corpus:
        for number, seed in enumerate(SEEDS[name]()):
            Path(corpus, str(number)).write_bytes(seed)
        flags = {
            "max_total_time": options.seconds,
            "rss_limit_mb": options.memory_mb,
            "seed": options.seed,
            "timeout": SECONDS_PER_INPUT,
            "max_len": LONGEST_INPUT,
            "artifact_prefix": FINDINGS / f"{name}-",
            "report_slow_units": SECONDS_PER_INPUT,
            "print_final_stats": 1,
        }
        command = [sys.executable, "-m", "fuzz.engine", name, corpus, *(f"-{k}={v}" for k, v in flags.items())]
        result = subprocess.run(command, cwd=FINDINGS.parents[1], capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(result.stdout, *result.stderr.splitlines()[-15:], sep="\n")
    inputs = sum(map(int, re.findall(r"number_of_executed_units: (\d+)", result.stderr)))
    print(f"{name}: {inputs:,} inputs, {'FAILED' if result.returncode else 'no failure'}", flush=True)
    return result.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(SEEDS)}; by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default 60)")
    parser.add_argument("--memory-mb", type=int, default=1024, help="for each target (default 1024)")
    parser.add_argument("--seed", type=int, default=0, help="by default, a random one")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(SEEDS):
        parser.error(f"there is no target {min(unknown)!r}")
    if options.seconds < 1 or options.memory_mb < 1:
        parser.error("--seconds and --memory-mb must be at least 1, since libFuzzer takes 0 for no cap")
    passed = [fuzz(name, options) for name in options.targets or SEEDS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
