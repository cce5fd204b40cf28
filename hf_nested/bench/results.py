"""What the harness finds, as a table or a chart."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    error: float
    exact: bool
    tokens_per_second: float
    peak_bytes: int | None
    floor_share: float | None  # the least time that the machine needs, over the time taken

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith(("nested", "patched"))


def table(results: list[Result]) -> str:
    """Markdown that also reads well as text. An alternative with another result than stock is not the one to beat."""
    rows = [["Workload", "Contender", "Tokens/s", "× padded", "× best other", "Of floor", "Peak MiB", "Error"]]
    for result in results:
        others = [other for other in results if other.workload == result.workload and other.exact and not other.is_ours]
        rivals, speed = {other.contender: other.tokens_per_second for other in others}, result.tokens_per_second
        rows.append(
            [
                result.workload,
                result.contender,
                f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}",
                f"{speed / rivals['padded']:.2f}" if "padded" in rivals else "",
                f"{speed / max(rivals.values()):.2f}" if rivals else "",
                "" if result.floor_share is None else f"{result.floor_share:.0%}",
                "" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.1f}",
                f"{result.error:.0e}" + ("" if result.exact else " WRONG"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * (width - 1) + ("-" if index < 2 else ":") for index, width in enumerate(widths)])
    return "\n".join(
        "| " + " | ".join(f"{cell:{'<' if index < 2 else '>'}{widths[index]}}" for index, cell in enumerate(row)) + " |"
        for row in rows
    )


def plot(results: list[Result], path: Path) -> None:
    """One panel of bars for each workload."""
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result.workload for result in results))
    figure = Figure(figsize=(8, 0.3 * len(results) + 0.7 * len(workloads)), layout="constrained")
    groups = [[result for result in results if result.workload == name] for name in workloads]
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=list(map(len, groups)))[:, 0]
    for panel, group in zip(panels, groups):
        speeds = [result.tokens_per_second / group[0].tokens_per_second for result in group]
        colours = ["#1f77b4" if result.is_ours else "#b0b0b0" for result in group]
        bars = panel.barh([result.contender for result in group], speeds, color=colours)
        panel.bar_label(bars, [f" {x:.1f}×" + ("" if r.exact else " (wrong result)") for x, r in zip(speeds, group)])
        panel.set_title(group[0].workload, loc="left", fontsize=11, parse_math=False)
        panel.set(xticks=[], xlim=(0, 1.15 * max(speeds)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.invert_yaxis()
    panels[-1].set_xlabel(f"real tokens a second, relative to {results[0].contender}")
    figure.savefig(path, dpi=110)
