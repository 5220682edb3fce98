"""Makes the tables by which `render` finds unknown fields and flags.

Each call rewrites one table whole, so name every version that it should know.
"""

import argparse
from pathlib import Path

from . import fields, flags
from .table import Table

FOLDER = Path(__file__).resolve().parents[2] / "src/assets/render/mistakes"


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/tables", description=__doc__)
    commands = parser.add_subparsers(dest="table", required=True)
    of_fields = commands.add_parser("fields", help="from the Go types in Kubernetes' repositories")
    of_fields.add_argument("clones", type=Path, help="a folder that keeps the repositories")
    of_fields.add_argument("minors", type=int, nargs="+", help="such as 34 for Kubernetes 1.34")
    of_flags = commands.add_parser("flags", help="from programs for linux/amd64; needs root")
    of_flags.add_argument("upstream", type=Path, nargs="+", help="folders of programs")
    of_flags.add_argument(
        "--patched", type=Path, nargs="+", default=[], help="the same, built from a changed tree"
    )
    args = parser.parse_args()

    table = Table()
    if args.table == "fields":
        for minor in args.minors:
            fields.add_release(table, args.clones, minor)
    else:
        for folder in args.upstream + args.patched:
            flags.add_programs(table, folder, is_patched=folder in args.patched)
    (FOLDER / f"{args.table}.txt").write_text(table.text(f"hack/tables {args.table}"))
