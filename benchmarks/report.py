"""Saved results as one Markdown table, with the machine below it."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from results import Result
from workload import MODEL, Comparison, Workload

_COLUMNS = ("", "Measure", "Treadle", "Peer", "Ahead by", "Target", "Verdict", "Share of limit")
_TIMES = "\N{MULTIPLICATION SIGN}"


def report(results: Mapping[str, Result], workloads: Mapping[str, Workload]) -> str:
    rows = [_COLUMNS, ("---",) * len(_COLUMNS)]
    for name, result in results.items():
        rows += [(name.upper(), *_cells(each, result)) for each in workloads[name].compare(result.runs)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([table, "", "Each figure is a median, with its range in brackets.", *_notes(results)])


def spread(values: list[float], unit: str) -> str:
    """The median, and the range if the values differ."""
    low, high = _number(min(values)), _number(max(values))
    return f"{_number(median(values))} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def _cells(line: Comparison, result: Result) -> tuple[str, ...]:
    peer = ahead = target = share = ""
    met = None
    if line.ours and line.theirs:
        ours, theirs = median(line.ours), median(line.theirs)
        better, worse = (ours, theirs) if line.higher_is_better else (theirs, ours)
        peer = f"{line.peer}: {spread(line.theirs, line.unit)}"
        ahead = f"{better / worse:.2f}{_TIMES}" if worse else ""
        met = None if line.target is None else better >= line.target * worse
    if line.target is not None:
        target = f"{line.target:.3g}{_TIMES}"
    if line.below is not None:
        target, met = f"under {line.below:g} {line.unit}", median(line.ours) < line.below if line.ours else None
    if line.flops_per_second:
        share = f"{line.flops_per_second / max(result.matrix_rates):.0%}"
    verdict = {True: "met", False: "**missed**", None: "not measured" if target else ""}[met]
    return line.label, spread(line.ours, line.unit) if line.ours else "", peer, ahead, target, verdict, share


def _notes(results: Mapping[str, Result]) -> list[str]:
    """Each note is said once, and names its workloads unless it holds for all."""
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for name, result in results.items():
        machine, settings = result.machine, result.settings
        facts = [f"{machine['hardware']}; {machine['software']}", f"Commit {machine['commit']}"]
        facts.append(
            f"Runs of each side, in fresh processes: {settings['repeats']}" if result.complete else "Cut short"
        )
        if result.matrix_rates and settings["model"] != MODEL:
            facts.append(f"Model {settings['model']}, which the targets are not for")
        for fact in facts:
            notes[fact].append(name.upper())
    lines = [fact + ("." if len(names) == len(results) else f" ({', '.join(names)}).") for fact, names in notes.items()]
    if rates := [max(result.matrix_rates) / 1e9 for result in results.values() if result.matrix_rates]:
        lines.append(f"Matrix products in fp32: {spread(rates, 'GFLOP/s')}.")
    return lines
