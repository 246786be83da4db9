"""Results as Markdown: every figure with its ratios, then each target and whether it is met."""

from collections.abc import Callable, Sequence
from typing import Any

from scripts.benchmark.rows import PEERS, ROWS, Target

Result = dict[str, Any]

FIGURES: dict[str, tuple[str, Callable[[Result], float]]] = {
    "rate": ("rate", lambda r: r["rows_per_s"]),
    "p50": ("p50", lambda r: r["p50_ms"]),
    "added": ("ms added to p50", lambda r: r["p50_ms"]),
    "tail": ("p99 over p50", lambda r: r["p99_ms"] / r["p50_ms"]),
    "growth": (
        "p99's growth, in slow batches",
        lambda r: (r["p99_ms"] - r["p99_alone_ms"]) / r["slow_batch_ms"],
    ),
    "cpu": ("CPU time per job", lambda r: r["cpu_us_per_job"]),
    "memory": ("memory per job in flight", lambda r: r["kb_per_job_in_flight"]),
}


def label(result: Result) -> str:
    return f"{result['system']} {result['variant']}".strip()


def problem(result: Result) -> str:
    failures = ", ".join(f"{count} x {reason}" for reason, count in result.get("failures", {}).items())
    return result.get("error") or failures or ("" if result["rows_per_s"] else "no job ended in the window")


def line(result: Result) -> str:
    """Everything about one result, for the log."""

    def brief(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + " ".join(f"{key}={brief(item)}" for key, item in value.items() if item) + "}"
        return f"{value:,.0f}" if isinstance(value, float) and value >= 100 else _number(value, ".3g")

    skip = ("row", "system", "variant", "seconds", "jobs", "jobs_per_s")
    figures = " ".join(f"{key}={brief(value)}" for key, value in result.items() if value and key not in skip)
    return f"{result['row']} {label(result)}: {figures}"


def _number(value: Any, form: str) -> str:
    return format(value, form) if isinstance(value, float) else "" if value is None else str(value)


def _other(results: Sequence[Result], result: Result, against: str, by: str = "rate") -> Result | None:
    """What to compare with: a system on this row, the best peer, or this system on another row."""
    good = [other for other in results if not problem(other)]
    if any(row.name == against for row in ROWS):
        return next((o for o in good if o["row"] == against and label(o) == label(result)), None)
    systems = (*PEERS, "triton-grpc") if against == "peer" else (against,)
    rivals = [other for other in good if other["row"] == result["row"] and other["system"] in systems]
    return max(rivals, key=lambda o: o["rows_per_s"] if by == "rate" else -o["p50_ms"], default=None)


def table(results: Sequence[Result]) -> str:
    lines = [
        "| Load | System | Rows/s | p50 ms | p99 ms | Of ceiling | x best peer | Setting |",
        "|---" * 8 + "|",
    ]
    for row in ROWS:
        for index, result in enumerate(r for r in results if r["row"] == row.name):
            cells = [""] * 5
            if "error" not in result:
                others = [_other(results, result, against) for against in ("ceiling", "peer")]
                of_ceiling, of_peer = (
                    other and result["rows_per_s"] / other["rows_per_s"] for other in others
                )
                times = [_number(result.get(key), ".2f") for key in ("p50_ms", "p99_ms")]
                cells = [
                    f"{result['rows_per_s']:,.0f}",
                    *times,
                    _number(of_ceiling, ".0%"),
                    _number(of_peer, ".2f"),
                ]
            fault = " ".join(problem(result).replace("|", "/").split())[:120]
            remark = f"FAILED: {fault}" if fault else result.get("setting", "")
            lines.append(_cells("" if index else row.title, label(result), *cells, remark))
    return "\n".join(lines)


def targets(results: Sequence[Result]) -> str:
    lines = ["| Load | System | Measure | Target | Measured | Met |", "|---" * 6 + "|"]
    for row in ROWS:
        for target in row.targets:
            own = [r for r in results if (r["row"], r["system"]) == (row.name, target.system)]
            lines += [_cells(row.name, label(result), *_verdict(results, result, target)) for result in own]
    return "\n".join(lines)


def _verdict(results: Sequence[Result], result: Result, target: Target) -> tuple[str, ...]:
    name, figure = FIGURES[target.figure]
    other = _other(results, result, target.against, target.figure) if target.against else None
    if target.against:
        name += f" against {other['system'] if other and target.against == 'peer' else target.against}"
    bound, remark = target.bound, ""
    ceiling = _other(results, result, "ceiling")
    if (target.figure, target.against) == ("rate", "peer") and other and ceiling:
        reachable = ceiling["rows_per_s"] / other["rows_per_s"]
        bound, remark = (reachable, " (the ceiling)") if reachable < bound else (bound, "")
    wanted = f"{'at most' if target.at_most else 'at least'} {round(bound, 2):,}{remark}"
    if problem(result) or (target.against and not other):
        return name, wanted, "", "FAILED" if problem(result) else "not compared"
    value = figure(result)
    if other:
        value = value - figure(other) if target.figure == "added" else value / (figure(other) or float("nan"))
    met = value <= bound if target.at_most else value >= bound
    return name, wanted, f"{value:,.{0 if value >= 100 else 3}f}", "yes" if met else "NO"


def _cells(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
