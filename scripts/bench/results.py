"""A benchmark's results: as JSON, and as table cells."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

FORMAT_VERSION = 1
HEADINGS = ["Row", "Work", "spillfs", "Beside", "Peer", "Ratio", "Target", "Met"]
SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


@dataclass
class Result:
    """One row beside one peer. Samples are seconds; a rate is `amount` over them."""

    name: str
    title: str
    unit: str
    amount: float | None
    peer: str
    seconds: list[float]
    peer_seconds: list[float]
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def speed(self) -> float:
        """Our speed over the peer's."""
        return statistics.median(self.peer_seconds) / statistics.median(self.seconds)

    @property
    def target_speed(self) -> float | None:
        return 1 / self.at_most if self.at_most else self.at_least

    @property
    def met(self) -> bool | None:
        return None if self.target_speed is None else self.speed >= self.target_speed

    def summary(self, seconds: list[float]) -> str:
        """The median, and half the range as a share of it."""
        middle = statistics.median(seconds)
        value = self.amount / middle if self.amount else middle / SECONDS_IN[self.unit]
        return f"{figure(value)} {self.unit} ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}"

    def cells(self) -> list[str]:
        if self.at_most:
            ratio, target = f"{1 / self.speed:.2f}× time", f"≤ {self.at_most:g}"
        else:
            ratio, target = f"{self.speed:.2f}×", f"≥ {self.at_least:g}" if self.at_least else ""
        return [
            self.name,
            self.title + (f" ({self.note})" if self.note else ""),
            self.summary(self.seconds),
            self.peer,
            self.summary(self.peer_seconds),
            ratio,
            target,
            {True: "yes", False: "NO", None: ""}[self.met],
        ]


@dataclass
class Report:
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        rows = [asdict(row) | {"speed": row.speed, "met": row.met} for row in self.results]
        document = {"version": FORMAT_VERSION} | asdict(self) | {"results": rows}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Report":
        document = json.loads(path.read_text())
        if document.pop("version", None) != FORMAT_VERSION:
            raise ValueError(f"{path} is not in format {FORMAT_VERSION}; run 'make bench' again")
        for row in document["results"]:
            del row["speed"], row["met"]
        return cls(**document | {"results": [Result(**row) for row in document["results"]]})

    def update(self, later: "Report") -> None:
        """Takes the rows of a later run, in place of any with the same name and peer."""
        rows = {(row.name, row.peer): row for row in self.results + later.results}
        self.results = list(rows.values())
        measured = {row.name for row in self.results}
        self.skipped, self.failed = (
            {names: why for names, why in absent.items() if not measured >= set(names.split())}
            for absent in (self.skipped | later.skipped, self.failed | later.failed)
        )

    def table(self) -> str:
        rows = [HEADINGS, *(result.cells() for result in self.results)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"skipped {name}: {why}" for name, why in self.skipped.items()]
        lines += [f"FAILED {name}: {why}" for name, why in self.failed.items()]
        return "\n".join(lines)
