"""The benchmarks that have a goal relative to a peer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from support import (
    BATCH, DRAIN, INBOX, WORKER, XARGS, Options, Row, create_fixture, measure_drain_rate,
    measure_latency, measure_medians, measure_milliseconds, read_memory_mb, read_proc_status,
    run_command, run_peer, run_poller, write_file,
)  # fmt: skip

SIGNALLING_WORKER = """exec mawk -W interactive '{ print "" > "finished"; fflush("finished"); print "ok" }'"""


def format_dash_loop(body: str) -> str:
    """Returns a script that runs `body` for each file `$f`, and then moves the file."""
    return f'for f in inbox/*.csv; do {body} && mv "$f" inbox/done/; done'


def measure_command(options: Options) -> Iterator[Row]:
    """One process per file, alone and two at a time"""
    count = options.scale_count(1000)
    rates = measure_medians(options.round_count, {
        "poll": lambda: measure_drain_rate(count, [*DRAIN, "--", "true"]),
        "dash": lambda: measure_drain_rate(count, format_dash_loop('/bin/true "$f"')),
        "poll -P2": lambda: measure_drain_rate(2 * count, [*DRAIN, "-P2", "--", "true"]),
        "xargs -P2": lambda: measure_drain_rate(2 * count, f"{XARGS} -n1 -P2 true", done_count=0),
    })  # fmt: skip
    yield Row("One command per file", rates["poll"], "files/s", "dash loop with `mv`", rates["dash"], "2.3×")
    yield Row("`--parallel 2`", rates["poll -P2"], "files/s", "`xargs -n1 -P2`", rates["xargs -P2"], "1.0×")


def measure_results(options: Options) -> Iterator[Row]:
    """A command that writes a result, which poll syncs"""
    count = options.scale_count(1000)
    poll = [*DRAIN, "--output-dir", "out", "--", "cp", "{}", "{out}/"]
    dash = "mkdir out; " + format_dash_loop('cp "$f" out/')
    rates = measure_medians(options.round_count, {
        "poll": lambda: measure_drain_rate(count, poll),
        "dash": lambda: measure_drain_rate(count, dash),
    })  # fmt: skip
    peer = "dash loop with `cp` and `mv`"
    yield Row("`cp {} {out}/`, results synced", rates["poll"], "files/s", peer, rates["dash"], "1.5×")


def measure_bulk(options: Options) -> Iterator[Row]:
    """--worker and --batch 500"""
    count = options.scale_count(15000)
    rates = measure_medians(options.round_count, {
        "worker": lambda: measure_drain_rate(count, [*DRAIN, *WORKER]),
        "batch": lambda: measure_drain_rate(count, [*DRAIN, *BATCH]),
        "xargs": lambda: measure_drain_rate(options.scale_count(1000), f"{XARGS} -n1 true", done_count=0),
    })  # fmt: skip
    yield Row("`--worker`", rates["worker"], "files/s", "`xargs -n1`", rates["xargs"], "15×")
    yield Row("`--batch 500`", rates["batch"], "files/s", "`xargs -n1`", rates["xargs"], "20×")


def measure_status(options: Options) -> Iterator[Row]:
    """status, start and stop"""
    create_fixture(options.scale_count(10000))
    run_command([*DRAIN, *BATCH])
    run_count = options.scale_count(200)
    daemon = f"daemon --name peer --pidfiles {os.getcwd()}"
    with run_poller(*INBOX, "--", "true"), run_peer(f"{daemon} --foreground -- sleep 600"):
        times = measure_medians(options.round_count, {
            "poll": lambda: measure_milliseconds("poll status", run_count),
            "daemon": lambda: measure_milliseconds(f"{daemon} --running", run_count),
            "true": lambda: measure_milliseconds("/bin/true", run_count),
        })  # fmt: skip
    yield Row("`status`", 1000 / times["poll"], "runs/s", "`daemon --running`", 1000 / times["daemon"], "1.2×")
    start = "poll start --daemon --dir inbox -- true"
    run_count = options.scale_count(15)
    start_time = measure_milliseconds(start, run_count, "sh -c 'poll stop; sleep 0.03'")
    run_command(["poll", "stop"])
    stop_time = measure_milliseconds("poll stop", run_count, f"sh -c '{start}; sleep 0.03'")
    work = f"`start --daemon` and `stop`, after {options.scale_count(10000):,} items"
    yield Row(work, start_time + stop_time, "ms", "`/bin/true`", times["true"])


def start_direvent(command: str) -> AbstractContextManager[int]:
    write_file("direvent.conf", f'watcher {{ path {os.getcwd()}/inbox; event create; command "{command}"; }}')
    return run_peer(["direvent", "-f", "direvent.conf"])


def measure_arrival(options: Options) -> Iterator[Row]:
    """Latency from a file's arrival to its command's end"""

    def measure_watcher(start_watcher: Callable[[], AbstractContextManager[int]]) -> float:
        create_fixture()
        os.mkfifo("finished")
        write_file("signal", f"#!/bin/sh\necho > {os.getcwd()}/finished\n", 0o755)
        with start_watcher():
            return measure_latency(options.scale_count(40))

    times = measure_medians(options.round_count, {
        "poll": lambda: measure_watcher(lambda: run_poller(*INBOX, "--", "./signal")),
        "worker": lambda: measure_watcher(lambda: run_poller(*INBOX, "--worker", "--shell", SIGNALLING_WORKER)),
        "direvent": lambda: measure_watcher(lambda: start_direvent(f"{os.getcwd()}/signal")),
    })  # fmt: skip
    yield Row("Arrival to the command's end", times["poll"], "ms", "direvent", times["direvent"], "at most 1.2×")
    yield Row("The same, with `--worker`", times["worker"], "ms", "direvent", times["direvent"], "at most 0.5×")


def count_wakeups(pid: int) -> int:
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            total += read_proc_status(str(task), "voluntary_ctxt_switches")
    return total


def measure_idle(options: Options) -> Iterator[Row]:
    """Memory and wake-ups while idle"""
    create_fixture()
    idle_seconds = max(1, round(10 * options.scale))
    with run_poller("--dir", "inbox", "--", "true") as poll_pid, start_direvent("/bin/true") as peer_pid:
        pids = [poll_pid, peer_pid]
        time.sleep(1.5)
        initial_counts = [count_wakeups(pid) for pid in pids]
        time.sleep(idle_seconds)
        wakeups = [count_wakeups(pid) - count for pid, count in zip(pids, initial_counts)]
        memory = [read_memory_mb(pid) for pid in pids]
    yield Row("Resident when idle", memory[0], "MB", "direvent", memory[1], "4.5 MB")
    yield Row(f"Idle for {idle_seconds} s", wakeups[0], "wake-ups", "direvent", wakeups[1], "0")
