"""A ledger as JSON, and that as text."""

from tests.support.cost.ledger import COLLECTIVE_LATENCY, RATES

GIB = 2**30
_KERNELS = ("products", "attention", "compiled", "eager")
_KINDS = (*_KERNELS, "collectives", "copies", "host waits")
ASSUMPTIONS = {
    "per_second": RATES,
    "collective_latency_seconds": COLLECTIVE_LATENCY,
    "note": "Counts are from a run on meta tensors. Every time and MFU is an ESTIMATE, at these assumed H100 rates: "
    "nothing overlaps, launches, host waits and pipeline bubbles cost nothing, and routing is even.",
}


def summarize(ledger, run, in_a_step, flops):
    """`run` microbatches were counted, each with these useful `flops` on this rank."""
    each, once = _section(ledger, "microbatches", run), _section(ledger, "once", 1)
    each["estimated_mfu"] = flops / each["estimated_seconds"] / RATES["peak FLOP"]
    seconds = in_a_step * each["estimated_seconds"] + once["estimated_seconds"]
    step = {"estimated_seconds": seconds, "estimated_mfu": in_a_step * flops / seconds / RATES["peak FLOP"]}
    return {"useful_flops": flops, "microbatch": each, "once_a_step": once, "step": step}


def _section(ledger, section, repeats):
    operations = [
        {
            "kind": kind,
            "name": name,
            "calls": tally.calls / repeats,
            "flops": tally.flops / repeats,
            "bytes": tally.bytes / repeats,
            "estimated_seconds": tally.seconds / repeats,
        }
        for (own, kind, name), tally in ledger.work.items()
        if own == section
    ]
    return {
        "launches": _total(operations, "calls", (*_KERNELS, "collectives")),
        "host_waits": _total(operations, "calls", ["host waits"]),
        "collectives": _total(operations, "calls", ["collectives"]),
        "memory_bytes": _total(operations, "bytes", _KERNELS),
        "collective_bytes": _total(operations, "bytes", ["collectives"]),
        "copied_bytes": _total(operations, "bytes", ["copies"]),
        "estimated_seconds": _total(operations, "estimated_seconds", _KINDS),
        "operations": sorted(operations, key=lambda each: -each["estimated_seconds"]),
    }


def _total(operations, field, kinds):
    return sum(each[field] for each in operations if each["kind"] in kinds)


def describe(pools, detailed):
    rates = ", ".join(f"{name} {rate:.3g}" for name, rate in RATES.items())
    lines = [ASSUMPTIONS["note"], f"Assumed per second: {rates}. Each collective adds {COLLECTIVE_LATENCY:g} s."]
    for name, pool in pools.items():
        parts = ", ".join(f"{part} {size / GIB:.2f}" for part, size in pool["parts"].items())
        lines += ["", f"Pool: {name}", f"  GiB by part: {parts}"]
        for phase, found in pool["phases"].items():
            lines += ["", *_describe_phase(phase, found, detailed)]
    return "\n".join(lines)


def _describe_phase(phase, found, detailed):
    peak, activations, kept = (found[f"{name}_bytes"] / GIB for name in ("peak", "activation", "kept"))
    yield f"  Phase: {phase}. GiB at the peak {peak:.2f}, of activations {activations:.2f}, kept afterwards {kept:.2f}"
    yield from _describe_section(f"A microbatch of {found['tokens']} tokens", found["microbatch"], detailed)
    yield from _describe_section("Once a step", found["once_a_step"], detailed)
    step = found["step"]
    yield f"    Estimated MFU of a microbatch: {found['microbatch']['estimated_mfu']:.0%}"
    estimate = f"{step['estimated_seconds']:.1f} s, MFU {step['estimated_mfu']:.0%}"
    yield f"    Estimated for a step of {found['microbatches_in_a_step']} such microbatches: {estimate}"


def _describe_section(title, section, detailed):
    if not section["operations"]:
        return
    counts = f"{section['launches']:,.0f} launches, {section['host_waits']:g} host waits"
    yield f"    {title}: {counts}, an estimated {section['estimated_seconds'] * 1e3:.0f} ms"
    yield f"      {'':32}{'calls':>8}{'TFLOP':>9}{'GB':>9}{'estimated ms':>14}"
    for kind in _KINDS:
        if own := [each for each in section["operations"] if each["kind"] == kind]:
            yield _row(kind, own)
        if detailed:
            yield from (_row(f"  {each['name']}", [each]) for each in own)


def _row(label, operations):
    fields = ("calls", "flops", "bytes", "estimated_seconds")
    calls, flops, size, seconds = (sum(each[field] for each in operations) for field in fields)
    return f"      {label:32}{calls:8.0f}{flops / 1e12:9.1f}{size / 1e9:9.1f}{seconds * 1e3:14.1f}"
