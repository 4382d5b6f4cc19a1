"""Fixtures, measurements and process control that the benchmarks share."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
FILE_CONTENT = "id,total\n1,2\n"
ONCE = ["poll", "start", "--once", "--logfile", "log"]
INBOX = ["--dir", "inbox", "--settle", "0"]
DRAIN = [*ONCE, *INBOX]
BATCH = ["--batch", "500", "--", "true"]
WORKER = ["--worker", "--", "mawk", "-W", "interactive", '{ print "ok" }']
XARGS = "find inbox -type f -print0 | xargs -0"

# A string is run by /bin/sh.
Command = str | Sequence[str]
_fixture_numbers = itertools.count(1)


@dataclass(frozen=True)
class Options:
    """The size of a run."""

    scale: float
    round_count: int

    def scale_count(self, count: int) -> int:
        """Returns `count` times the scale, and at least 10."""
        return max(10, round(count * self.scale))


@dataclass(frozen=True)
class Row:
    """One line of the result table. The ratio is `value / peer_value`."""

    work: str
    value: float
    unit: str
    peer: str = ""
    peer_value: float | None = None
    goal: str = ""


def build_binary(command: Sequence[str], get_path: Callable[[str], Path]) -> Path:
    """Returns $POLL if it is set. Otherwise runs `command`, and passes its stdout to `get_path`."""
    if "POLL" in os.environ:
        return Path(os.environ["POLL"]).resolve()
    built = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    return CHECKOUT / get_path(built.stdout)


@contextlib.contextmanager
def enter_sandbox(binary: Path) -> Iterator[Path]:
    """Creates a temporary directory, and a minimal environment with `binary` on PATH as `poll`.

    The size of the environment is part of the cost of a spawn, so every tool gets the same one.
    """
    with tempfile.TemporaryDirectory() as root:
        shutil.copy(binary, f"{root}/poll")
        os.environ.clear()
        os.environ.update(PATH=f"{root}:/usr/bin:/usr/sbin", HOME=root, LANG="C.UTF-8")
        os.chdir(root)
        try:
            yield Path(root)
        finally:
            os.chdir("/")


def format_file_name(index: int) -> str:
    return f"report-{index:07}.csv"


def create_fixture(
    file_count: int = 0,
    format_name: Callable[[int], str] = format_file_name,
    is_sparse: bool = False,
) -> None:
    """Changes to a new directory with `file_count` small files in inbox/.

    Earlier fixtures stay until the end, because ext4 is slow to reuse inodes that were just freed.
    """
    directory = Path(os.environ["HOME"], str(next(_fixture_numbers)))
    (directory / "inbox").mkdir(parents=True)
    os.chdir(directory)
    for index in range(file_count):
        name = format_name(index)
        if "/" in name:
            os.makedirs(f"inbox/{os.path.dirname(name)}", exist_ok=True)
        if is_sparse:
            descriptor = os.open(f"inbox/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
            os.ftruncate(descriptor, len(FILE_CONTENT))
            os.close(descriptor)
        else:
            write_file(f"inbox/{name}", FILE_CONTENT)
    os.sync()


def write_file(path: str, text: str, mode: int = 0o644) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def count_files(directory: str) -> int:
    return sum(len(names) for _, _, names in os.walk(directory))


def check_equal(description: str, actual: object, expected: object) -> None:
    """Aborts a benchmark that did not do the work that it timed."""
    if actual != expected:
        raise RuntimeError(f"{description}: expected {expected}, got {actual}")


def run_command(command: Command, expected_code: int = 0) -> None:
    """Runs `command` with its stdout discarded, and checks its exit code."""
    result = subprocess.run(command, shell=isinstance(command, str), stdout=subprocess.DEVNULL)
    check_equal(f"exit code of {command}", result.returncode, expected_code)


def read_output(command: Sequence[str]) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure_seconds(command: Command, expected_code: int = 0) -> float:
    started_at = time.perf_counter()
    run_command(command, expected_code)
    return time.perf_counter() - started_at


def measure_seconds_and_memory(command: Sequence[str]) -> tuple[float, float]:
    """Also returns the peak resident MB, from GNU time: a direct child would inherit our peak."""
    seconds = measure_seconds(["/usr/bin/time", "-f", "%M", "-o", "peak", *command])
    return seconds, int(Path("peak").read_text()) / 1024


def measure_milliseconds(command: str, run_count: int, preparation: str | None = None) -> float:
    """Returns the median duration of a short command, which runs without a shell."""
    flags = ["-N", "--warmup", "3", "--runs", str(run_count), "--export-json", "times.json"]
    if preparation:
        flags += ["--prepare", preparation]
    subprocess.run(["hyperfine", *flags, command], capture_output=True, check=True)
    return float(json.loads(Path("times.json").read_text())["results"][0]["median"]) * 1000


def measure_drain_rate(
    file_count: int,
    command: Command,
    done_count: int | None = None,
    format_name: Callable[[int], str] = format_file_name,
) -> float:
    """Returns the files per second of `command` on a new fixture.

    `done_count` is the expected number of files in inbox/done, by default `file_count`.
    """
    create_fixture(file_count, format_name)
    os.mkdir("inbox/done")
    seconds = measure_seconds(command)
    expected = file_count if done_count is None else done_count
    check_equal(f"files in inbox/done after {command}", count_files("inbox/done"), expected)
    return file_count / seconds


def measure_medians(round_count: int, measures: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Interleaves the rounds of `measures`, so that background noise affects all of them."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(round_count)]
    return {name: statistics.median(values[name] for values in rounds) for name in measures}


def measure_latency(file_count: int) -> float:
    """Returns the median milliseconds from a file's arrival to a write to the FIFO `finished`."""
    latencies = []
    with open("finished", "r+b", buffering=0) as fifo:
        for index in range(file_count):
            write_file("new", FILE_CONTENT)
            time.sleep(0.03)
            started_at = time.perf_counter()
            os.rename("new", f"inbox/new-{index}")
            fifo.read(1)
            latencies.append(time.perf_counter() - started_at)
    return statistics.median(latencies) * 1000


def read_status() -> dict:
    return json.loads(read_output(["poll", "status", "--format", "json"]))


@contextlib.contextmanager
def run_poller(*arguments: str, environment: Mapping[str, str] | None = None) -> Iterator[int]:
    """Starts a daemon, yields its pid, and always stops it."""
    command = ["poll", "start", "--daemon", *arguments]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    try:
        yield read_status()["pid"]
    finally:
        subprocess.run(["poll", "stop", "--force"], capture_output=True)


@contextlib.contextmanager
def run_peer(command: Command) -> Iterator[int]:
    """Starts `command` in its own session, yields its pid, and always kills its group."""
    process = subprocess.Popen(
        command,
        shell=isinstance(command, str),
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        # The peers have no readiness notification.
        time.sleep(0.3)
        yield process.pid
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_proc_status(directory: str, key: str) -> int:
    """Returns the number for `key` in the status file of a /proc `directory`."""
    for line in Path(directory, "status").read_text().splitlines():
        if line.startswith(f"{key}:"):
            return int(line.split()[1])
    raise KeyError(key)


def read_memory_mb(pid: int, key: str = "VmRSS") -> float:
    return read_proc_status(f"/proc/{pid}", key) / 1024


def count_descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))
