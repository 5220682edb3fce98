"""Writes the format that src/assets/render/mistakes/table.rs describes and reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

Release = tuple[int, int]


class Table:
    def __init__(self) -> None:
        self.is_patched: dict[Release, bool] = {}
        self.sections: dict[str, dict[str, set[Release]]] = defaultdict(lambda: defaultdict(set))

    def add(self, section: str, rows: Iterable[str], release: Release, is_patched: bool) -> None:
        self.is_patched[release] = is_patched or self.is_patched.get(release, False)
        # A type with no fields gets a section too.
        known = self.sections[section]
        for row in rows:
            known[row].add(release)

    def text(self, command: str) -> str:
        lines = [f"# Made by `{command}`. table.rs describes the format.", "releases"]
        for release, is_patched in sorted(self.is_patched.items()):
            lines.append(f" {name(release)} {'patched' if is_patched else 'upstream'}")
        for section, rows in sorted(self.sections.items()):
            lines.append(section)
            for row, releases in sorted(rows.items()):
                lines += [f" {row} {span}".rstrip() for span in self.spans(releases)]
        return "\n".join(lines) + "\n"

    def spans(self, releases: set[Release]) -> Iterator[str]:
        """An end is left open where it can be, so that a new release changes few rows."""
        major, _ = min(releases)
        known = sorted(release for release in self.is_patched if release[0] == major)
        for is_in, group in groupby(known, releases.__contains__):
            run = list(group)
            first = name(run[0]) if run[0] != known[0] else ""
            last = name(run[-1]) if run[-1] != known[-1] else ""
            if is_in:
                yield f"{first}..{last}" if first or last else ""


def name(release: Release) -> str:
    return f"{release[0]}.{release[1]}"
