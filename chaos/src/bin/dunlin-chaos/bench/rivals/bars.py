"""The count and the mean price of each symbol in each minute, of the JSON lines in a file.

It prints how many events it has counted, and the seconds that they took once Python had started.
"""

import json
import sys
import time
from datetime import UTC, datetime, timedelta
from typing import Any

import bytewax.operators as op
from bytewax.connectors.files import FileSource
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, TumblingWindower, fold_window
from bytewax.testing import TestingSink, run_main

Tick = dict[str, Any]
Sums = tuple[int, float]


def time_of(tick: Tick) -> datetime:
    return datetime.fromisoformat(tick["time"])


def add(sums: Sums, tick: Tick) -> Sums:
    return sums[0] + 1, sums[1] + tick["price"]


def merge(one: Sums, other: Sums) -> Sums:
    return one[0] + other[0], one[1] + other[1]


flow = Dataflow("bars")
ticks = op.map("parse", op.input("read", flow, FileSource(sys.argv[1])), json.loads)
bars = fold_window(
    "bars",
    op.key_on("symbol", ticks, lambda tick: tick["symbol"]),
    EventClock(time_of, wait_for_system_duration=timedelta(seconds=10)),
    TumblingWindower(timedelta(minutes=1), datetime(1970, 1, 1, tzinfo=UTC)),
    lambda: (0, 0.0),
    add,
    merge,
    ordered=False,
)
rows: list[tuple[str, tuple[int, Sums]]] = []
op.output("rows", bars.down, TestingSink(rows))

began = time.perf_counter()
run_main(flow)
print(sum(count for _, (_, (count, _)) in rows), time.perf_counter() - began)
