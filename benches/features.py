"""One benchmark for each feature, on inputs that the fast paths are not tuned for."""

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from goals import format_dash_loop
from support import (
    BATCH, DRAIN, INBOX, ONCE, WORKER, XARGS, Options, Row, check_equal, count_files,
    create_fixture, measure_drain_rate, measure_latency, measure_medians, measure_milliseconds,
    measure_seconds, measure_seconds_and_memory, read_memory_mb, read_output, run_command,
    run_poller, write_file,
)  # fmt: skip

KEEP = ["--dir", "inbox", "--settle", "0", "--after", "keep"]


def measure_tree(options: Options) -> Iterator[Row]:
    """Deep trees and long names"""
    count = options.scale_count(10000)
    command = [*DRAIN, "--recursive", *BATCH]
    flat_rate = measure_drain_rate(count, command)
    shapes = {
        "A tree 2 deep": lambda index: f"{index % 12}/{index % 31}/{index}.csv",
        "A tree 12 deep": lambda index: "".join(f"d{index >> level & 1}/" for level in range(12)) + f"{index}.csv",
        "Names of 255 bytes": lambda index: f"{index:07}".ljust(255, "x"),
    }
    for work, format_name in shapes.items():
        rate = measure_drain_rate(count, command, format_name=format_name)
        yield Row(f"{work}, `--batch 500`", rate, "files/s", "a flat directory", flat_rate)


def measure_failures(options: Options) -> Iterator[Row]:
    """Items that fail, and are retried"""
    count = options.scale_count(10000)
    success_rate = measure_drain_rate(count, [*DRAIN, *WORKER])
    create_fixture(count)
    failing_worker = [*WORKER[:-1], '{ print "fail" }']
    seconds = measure_seconds([*DRAIN, "--failure-threshold", "0", *failing_worker], expected_code=1)
    check_equal("files in inbox/failed", count_files("inbox/failed"), count)
    yield Row("Failing items, `--worker`", count / seconds, "files/s", "successful items", success_rate)
    seconds = measure_seconds(["poll", "retry", "--all"]) + measure_seconds([*DRAIN, *WORKER])
    check_equal("files in inbox/done", count_files("inbox/done"), count)
    yield Row("`retry --all`, and running them again", count / seconds, "files/s", "successful items", success_rate)


def measure_output(options: Options) -> Iterator[Row]:
    """Command output, logged to a file"""
    size_mb = options.scale_count(512)
    script = f"(yes 'a line of ordinary length, as a converter prints them' || true) | head -c {size_mb}M"
    create_fixture(1)
    cat_rate = size_mb / measure_seconds(f"{script} | cat > log")
    os.remove("log")
    seconds, peak_mb = measure_seconds_and_memory([*DRAIN, "--shell", script])
    check_equal("the log holds all output", os.path.getsize("log") > size_mb << 20, True)
    os.remove("log")
    yield Row("Command output", size_mb / seconds, "MB/s", "`cat` through a pipe, to a file", cat_rate)
    yield Row("Its peak memory", peak_mb, "MB")


def measure_listing(options: Options) -> Iterator[Row]:
    """A long listing with ten new lines: sorted, shuffled and JSON"""
    count = options.scale_count(1_000_000)
    create_fixture()
    start = [*ONCE, "--list-command", "cat listing", "--skip-existing", "--shell", "echo >> ran"]
    run_command(f"seq -f 's3://bucket/2027/report-%07.0f.csv' {count + 30} > all; head -n {count} all > listing")
    run_command(start)
    to_json = """mawk '{ print "{\\"id\\":\\"" $0 "\\",\\"size\\":5}" }'"""
    results = []
    for index, (conversion, flags) in enumerate([("cat", []), ("shuf", []), (to_json, ["--key", "id"])], 1):
        run_command(f"head -n {count + 10 * index} all | {conversion} > listing")
        if flags:
            # Another --key is another source, with a history of its own.
            run_command("mv listing next; head -n -10 next > listing; rm -r .poll")
            run_command([*start, *flags])
            os.rename("next", "listing")
        results.append(measure_seconds_and_memory([*start, *flags]))
        check_equal("items run", os.path.getsize("ran"), 10 * index)
    (sorted_seconds, _), (shuffled_seconds, peak_mb), (json_seconds, _) = results
    sort_seconds = measure_seconds("LC_ALL=C sort all | LC_ALL=C comm -23 - all")
    yield Row(f"A sorted listing of {count:,} lines", sorted_seconds, "s", "`sort` and `comm`", sort_seconds)
    yield Row("The same, shuffled", shuffled_seconds, "s", "sorted", sorted_seconds)
    yield Row("Its peak memory", peak_mb, "MB")
    yield Row("The same, as JSON", json_seconds, "s", "sorted", sorted_seconds)


def measure_pipe(options: Options) -> Iterator[Row]:
    """--shell with a pipe"""
    count = options.scale_count(500)
    poll_rate = measure_drain_rate(count, [*DRAIN, "--shell", 'cat "$1" | cat > /dev/null'])
    dash_rate = measure_drain_rate(count, format_dash_loop('cat "$f" | cat > /dev/null'))
    yield Row("`--shell` with a pipe", poll_rate, "files/s", "dash loop with `mv`", dash_rate)


def measure_hashing(options: Options) -> Iterator[Row]:
    """Hashing the files of --after keep"""
    size_mb = options.scale_count(512)
    create_fixture()
    run_command(f"head -c {size_mb}M /dev/zero | split -b 8M - inbox/part-; sync")
    command = [*ONCE, *KEEP, "--batch", "500", "--shell", "echo >> ran"]
    read_rate = size_mb / measure_seconds("cat inbox/* > /dev/null")
    yield Row("Large files with `--after keep`", size_mb / measure_seconds(command), "MB/s", "`cat`", read_rate)
    run_command("chmod 600 inbox/*; rm ran")
    yield Row("The same, after a `chmod`", size_mb / measure_seconds(command), "MB/s", "`cat`", read_rate)
    check_equal("a chmod ran the command", os.path.exists("ran"), False)
    run_command("rm inbox/part-*")


def measure_after(options: Options) -> Iterator[Row]:
    """--after delete and --after keep"""
    count = options.scale_count(10000)
    move_rate = measure_drain_rate(count, [*DRAIN, *BATCH])
    for action, remaining_count in [("delete", 0), ("keep", count)]:
        rate = measure_drain_rate(count, [*DRAIN, "--after", action, *BATCH], done_count=0)
        check_equal("files in inbox", len(list(Path("inbox").glob("*.csv"))), remaining_count)
        yield Row(f"`--after {action}`, `--batch 500`", rate, "files/s", "`--after move`", move_rate)
    count = options.scale_count(500)
    poll_rate = measure_drain_rate(count, [*DRAIN, "--after", "delete", "--", "true"], done_count=0)
    dash_rate = measure_drain_rate(count, 'for f in inbox/*.csv; do /bin/true "$f" && rm "$f"; done', done_count=0)
    yield Row("`--after delete`, one command per file", poll_rate, "files/s", "dash loop with `rm`", dash_rate)


def measure_directories(options: Options) -> Iterator[Row]:
    """Directories as items"""
    count = options.scale_count(500)
    command = [*DRAIN, "--directories", "--", "true"]
    dash = 'for d in inbox/run-*; do /bin/true "$d" && mv "$d" inbox/done/; done'
    rates = [
        measure_drain_rate(5 * count, script, format_name=lambda index: f"run-{index // 5}/{index}.csv") / 5
        for script in (command, dash)
    ]
    yield Row("`--directories`, five files each", rates[0], "items/s", "dash loop with `mv`", rates[1])
    count = options.scale_count(100_000)
    create_fixture(count, lambda index: f"run/{index // 1000}/{index}.csv", is_sparse=True)
    find_seconds = measure_seconds(["find", "inbox", "-printf", "%s %T@"])
    seconds = measure_seconds(command)
    check_equal("files in inbox/done", count_files("inbox/done"), count)
    yield Row(f"One directory of {count:,} files", seconds, "s", "one `find -printf`", find_seconds)


def measure_history(options: Options) -> Iterator[Row]:
    """history --since, behind a million attempts"""
    count = options.scale_count(1_000_000)
    create_fixture()
    command = ["poll", "start", "--once", "--logfile", "/dev/null", "--list-command", "cat listing", *BATCH]
    run_command(f"seq {count} > listing")
    yield Row("New lines, `--batch 500`", count / measure_seconds(command), "lines/s")
    since = int(time.time()) + 1
    time.sleep(since - time.time())
    run_command("seq -f recent-%g 100 > listing")
    run_command(command)
    query = f"poll history --since {datetime.fromtimestamp(since, UTC):%Y-%m-%dT%H:%M:%SZ}"
    check_equal("recent rows", read_output(query.split()).count("recent-"), 100)
    times = [measure_milliseconds(command, 10) for command in (query, "tail -n 100 .poll/logs/events.jsonl")]
    work = f"`history --since`: the last 100 of {count:,} attempts"
    yield Row(work, times[0], "ms", "`tail` of the event log", times[1], "50 ms")


def measure_retention(options: Options) -> Iterator[Row]:
    """--retention"""
    count = options.scale_count(10000)
    find_rate = measure_drain_rate(count, "find inbox -type f -delete", done_count=0)
    measure_drain_rate(count, [*DRAIN, "--retention", "1d", *BATCH])
    time.sleep(1)
    os.sync()
    seconds = measure_seconds([*DRAIN, "--retention", "1s", *BATCH])
    check_equal("files in inbox/done", count_files("inbox/done"), 0)
    yield Row("Expiry by `--retention`", count / seconds, "files/s", "`find -delete`", find_rate)


def measure_crontab(options: Options) -> Iterator[Row]:
    """A crontab of 1,000 lines"""
    count = options.scale_count(1000)
    create_fixture()
    write_file("jobs", "".join(f"{index % 60} {index % 24} 29 2 * true {index}\n" for index in range(count)))
    started_at = time.perf_counter()
    with run_poller("--crontab", "jobs") as pid:
        seconds = time.perf_counter() - started_at
        time.sleep(1)
        yield Row(f"A crontab of {count:,} lines: start and `status`", seconds, "s", goal="1 s")
        yield Row("Its resident memory", read_memory_mb(pid), "MB", goal="20 MB")
        yield Row("Its threads", len(os.listdir(f"/proc/{pid}/task")), "threads")
        yield Row("Its `status`", measure_milliseconds("poll status", 10), "ms")
        yield Row("Its `reload`", measure_seconds(["poll", "reload"]) * 1000, "ms")


def measure_backlog(options: Options) -> Iterator[Row]:
    """A backlog of a million sparse files"""
    rates = []
    for count in (options.scale_count(15000), options.scale_count(1_000_000)):
        create_fixture(count, is_sparse=True)
        seconds, peak_mb = measure_seconds_and_memory([*DRAIN, *BATCH])
        check_equal("files in inbox/done", len(os.listdir("inbox/done")), count)
        rates.append(count / seconds)
    peer = f"{options.scale_count(15000):,} files"
    yield Row(f"A backlog of {count:,} files, `--batch 500`", rates[1], "files/s", peer, rates[0], "0.8×")
    yield Row("Its peak memory", peak_mb, "MB", goal="100 MB")
    yield Row("Its ledger", os.path.getsize(".poll/ledger.db") / count, "bytes/item")


def measure_kept(options: Options) -> Iterator[Row]:
    """A large directory with --after keep"""
    count = options.scale_count(100_000)
    create_fixture(count, is_sparse=True)
    os.mkfifo("finished")
    run_command([*ONCE, *KEEP, "--skip-existing", "--", "true"])
    with run_poller(*KEEP, "--interval", "1h", "--shell", "echo > finished") as pid:
        run_command(["poll", "wake", "--wait"])
        yield Row(f"One new file among {count:,} kept ones", measure_latency(options.scale_count(40)), "ms")
        times = measure_medians(options.round_count, {
            "poll": lambda: measure_seconds(["poll", "wake", "--wait"]),
            "find": lambda: measure_seconds(["find", "inbox", "-printf", "%s %T@"]),
        })  # fmt: skip
        yield Row("An idle scan of them", times["poll"], "s", "`find -printf`", times["find"])
        yield Row("Its resident memory", read_memory_mb(pid), "MB")


def measure_stop(options: Options) -> Iterator[Row]:
    """stop during the scan and the drain of a backlog"""
    count = options.scale_count(100_000)
    create_fixture(count, is_sparse=True)
    stop_seconds = []
    for delay in [0, 0.05, 0.1, 0.2, 0.4, 0.8]:
        with run_poller(*INBOX, *BATCH):
            time.sleep(delay * options.scale)
            stop_seconds.append(measure_seconds(["poll", "stop"]))
    yield Row(f"The slowest of six `stop`s in a backlog of {count:,}", max(stop_seconds) * 1000, "ms")


def measure_jobs(options: Options) -> Iterator[Row]:
    """100 directory jobs, and --parallel 200"""
    count = options.scale_count(100)
    create_fixture()
    for index in range(count):
        os.mkdir(f"inbox/{index}")
    jobs = (f'[[job]]\nname = "j{index}"\ndir = "inbox/{index}"\nrun = "true"\n' for index in range(count))
    Path("poll.toml").write_text("".join(jobs))
    with run_poller() as pid:
        yield Row(f"{count} directory jobs: resident memory", read_memory_mb(pid), "MB")
        for subcommand in ["wake --wait", "reload", "restart", "stop"]:
            yield Row(f"Their `{subcommand}`", measure_seconds(["poll", *subcommand.split()]) * 1000, "ms")
    count = options.scale_count(200)
    poll_rate = measure_drain_rate(2 * count, [*DRAIN, f"-P{count}", "--shell", "exec sleep 1"])
    xargs_rate = measure_drain_rate(2 * count, f"{XARGS} -n1 -P{count} sh -c 'exec sleep 1'", done_count=0)
    yield Row(f"`sleep 1` with `--parallel {count}`", poll_rate, "files/s", f"`xargs -P{count}`", xargs_rate)
