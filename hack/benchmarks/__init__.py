"""`driver` and `table` run on this machine. The rest runs on a lab host, entered at `host`."""

Figures = dict[str, float]
# All that was measured of each tool.
Runs = dict[str, list[Figures]]
