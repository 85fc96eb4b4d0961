"""Run the suite on this machine's GPU, then race the kernels against their peers."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from attnix.errors import AttnixError, run_command
from benchmarks.gpu import ROOT, present
from benchmarks.report import load_results, progress, save_results

# No race starts after this, so that the whole command ends within 8 minutes.
DEADLINE = 7 * 60


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build/benchmarks", help="default: build/benchmarks")
    add("--no-suite", action="store_true", help="run only the benchmark")
    add("--rehearse", action="store_true", help="try the command on the CPU, with small shapes")
    add("--load", type=Path, metavar="JSON", help="show and plot these results; run nothing")
    return parser.parse_args(arguments)


def require(package: str, fix: str) -> None:
    if not importlib.util.find_spec(package):
        raise AttnixError(f"{package} is missing; {fix}")


def run_suite(backend: str, tests: str, environment: dict[str, str]) -> bool:
    command = [sys.executable, "-m", "pytest", tests, "--backend", backend, "-q", "--tb=short"]
    command += ["-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, stdout=sys.stderr)
    return done.returncode == 0


def measure(options: argparse.Namespace, path: Path) -> dict[str, Any]:
    start = time.monotonic()
    require("torch", "install a build of it for this GPU")
    require("paged_attention", "install its wheel for this GPU")
    from benchmarks.gpu import races
    from benchmarks.gpu.card import Card

    card = Card.rehearsal() if options.rehearse else Card.find()
    results: dict[str, Any] = {**card.describe(), "suite": {}, "races": [], "not_run": []}
    save_results(path, "gpu", results)  # a folder that cannot be written should fail now
    if not options.no_suite:
        require("pytest", "install it, or pass --no-suite")
        suite = results["suite"]
        suite["all ops"] = run_suite(card.device, "tests/ops", {})
        if card.device == "cuda":
            suite["kernel edges"] = run_suite("cuda", "tests/gpu/test_kernel_edges.py", {})
        if card.has_tensor_cores:
            portable = {"PAGED_ATTENTION_GPU_KERNEL": "portable"}
            for tests in ("attention", "attend"):
                suite[f"portable {tests}"] = run_suite(
                    "cuda", f"tests/ops/test_{tests}.py", portable
                )
        save_results(path, "gpu", results)

    for case in races.REHEARSAL if options.rehearse else races.CASES:
        if results["races"] and time.monotonic() - start > DEADLINE:
            results["not_run"].append(case.name)
        else:
            progress(f"racing: {case.name}")
            results["races"].append(races.run(case, card))
        # A peer's fault can end the process, so keep each result as it comes.
        save_results(path, "gpu", results)
    progress(f"wrote {path}")
    return results


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    path = options.out / "gpu-benchmark.json"
    results = load_results(options.load, "gpu") if options.load else measure(options, path)
    try:
        print(present.markdown(results))
    except (KeyError, TypeError) as error:
        raise AttnixError(f"{options.load} is incomplete ({error!r}); measure again") from None
    if importlib.util.find_spec("matplotlib"):
        present.save_plot(results, path.with_suffix(".svg"))
        progress(f"wrote {path.with_suffix('.svg')}")
    else:
        progress(f"no plot: where matplotlib is installed, pass --load {options.load or path}")
    return 0 if all(results["suite"].values()) else 1


if __name__ == "__main__":
    sys.exit(run_command(main))
