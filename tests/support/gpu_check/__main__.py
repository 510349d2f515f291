"""The command line of tools/gpu_check, which imports no torch: the checks run in a child process."""

import argparse
import time
from pathlib import Path

from tests.support.gpu_check import wheels
from tests.support.gpu_check.results import Results

PARTS = {
    "parity": "SFT and paged GRPO against transformers, in float32",
    "bfloat16": "a GRPO update of every family, on the 16-bit kernels",
    "throughput": "SFT, GRPO and a mixture of experts, timed beside plain transformers",
    "memory": "what each phase of paged GRPO holds",
    "telemetry": "NVML, and a run's samples and profile",
    "vllm": "vLLM's start, sleep and weight updates",
    "apart": "GRPO and distillation with the roles in pools of their own",
    "layouts": "parallel layouts, in float32",
    "layouts-bfloat16": "the same layouts, on the 16-bit kernels",
}
PART_SECONDS = 450
SIMULATION = "SIMULATION on a CPU: the GPU's branches, with stand-ins for the innermost kernels. No figure is a GPU's."


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="tools/gpu_check",
        description="Check hetsuite on this machine's devices, with no network, in parts of under 8 minutes.",
        epilog="parts:\n" + "\n".join(f"  {name:18}{text}" for name, text in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, metavar="NAME", help="run these parts, and keep the others' results")
    add("--next", action="store_true", help="run one part: the first with checks that have no result yet")
    add("--simulate", action="store_true", help="take the GPU's branches on a CPU, with small models")
    add("--prepare", action="store_true", help="fill .wheels/ for an offline machine with Python 3.12, then stop")
    add("--output", type=Path, help="the JSON file (default: runs/gpu_check.json, or gpu_check_simulated.json)")
    add("--timeout", type=float, default=300, help="seconds after which a check counts as hung (default: 300)")
    return parser.parse_args()


def run_part(child, results, part, timeout, deadline):
    """Checks that the part's time does not reach stay without a result. The first always gets all of `timeout`."""
    for place, name in enumerate(results.waiting(part)):
        allowed = timeout if place == 0 else min(timeout, deadline - time.monotonic())
        if allowed < min(timeout, 30):
            return
        result = child.check(part, name, allowed)
        if result["verdict"] == "hung" and allowed < timeout:
            return
        results.add(part, name, result)


def main():
    options = parse_arguments()
    if options.prepare:
        wheels.prepare()
        return
    from tests.support.gpu_check.child import Child  # it needs psutil, which --prepare does not

    deadline = time.monotonic() + PART_SECONDS
    path = options.output or wheels.ROOT / "runs" / f"gpu_check{'_simulated' if options.simulate else ''}.json"
    parts = options.only or list(PARTS)
    with Child(options.simulate) as child:
        machine, checks = child.survey()
        if options.simulate:
            print(SIMULATION)
        print("; ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
        results = Results(path, machine, SIMULATION if options.simulate else None, checks)
        if not options.next:
            results.forget(parts)
        while unfinished := [part for part in parts if results.waiting(part)]:
            run_part(child, results, unfinished[0], options.timeout, deadline)
            deadline = time.monotonic() + PART_SECONDS
            if options.next or (options.only and len(parts) == 1):
                break
    print(f"The {'simulated ' if options.simulate else ''}figures are in {path}.")
    if unfinished := [part for part in PARTS if results.waiting(part)]:
        print(f"Not finished: {', '.join(unfinished)}. Go on with --next.")
    failures = results.failures(parts)
    raise SystemExit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
