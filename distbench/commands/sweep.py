"""`distbench sweep`: a grid of benchmarks on this machine, one after another."""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from distbench.commands.run import refuse_nodes
from distbench.common.processes import Stopwatch, share_cores
from distbench.config.grid import MAX_POINTS, expand, named_sweeps, read_settings, whole_number
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.guard.progress import say
from distbench.jobs import torchrun
from distbench.jobs.checker import Checker
from distbench.jobs.points import (
    Point,
    add_retry_option,
    command_parser,
    compose_points,
    is_due,
    output_folder,
    place_points,
    set_aside,
    stored_result,
)
from distbench.jobs.summary import outcome, print_ranking
from distbench.jobs.supervise import WIND_DOWN_S, Interruption, supervise
from distbench.results.owner import local_process

_DESCRIPTION = """\
Runs every combination, each in its own processes and folder, and ranks them. The same command again
resumes. A sweep has at most {limit:,} points.

  KEY=A,B  KEY='range(1,9,2)'  model='glob(llama*)'   Hydra's sweep grammar, for any key and for nproc
  sweep=NAME   a named sweep: {names}
  repeats=N    separate launches of each point"""


def main(arguments: Sequence[str]) -> int:
    description = _DESCRIPTION.format(limit=MAX_POINTS, names=", ".join(named_sweeps()))
    parser = command_parser("sweep", "[sweep=NAME] [KEY=A,B ...] output_dir=DIR [--retry]", description)
    add_retry_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="check the points and list those left to run")
    options = parser.parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    repeats = whole_number("repeats", settings.pop("repeats", "1"))
    grid = expand(settings, options.config_dir, repeats)
    for each in grid:
        refuse_nodes(each)
    points = compose_points(grid, options)
    first = points[0].config
    chosen = Path(first.output_dir or "outputs/NEW").expanduser()
    if os.path.isdir(chosen) and not options.dry_run:
        with _only_sweep_in(chosen):
            pass  # refuse now, since checking uses the devices that the other sweep is timing
    with Checker(options.config_dir) as checker:
        points = [checker.with_nproc(point) for point in points]
        placed = place_points(points, chosen, repeats)
        due = [point for point in placed if is_due(stored_result(point), options.retry)]
        checker.check(due, here=True)
        checker.warn_of_changed_files(placed, options.retry)
    if options.dry_run:
        for point in due:
            say(point.title)
        say(f"{len(due)} of {len(placed)} point(s) would run")
        return EXIT_GOOD

    root = output_folder(first, "sweep")
    placed = place_points(points, root, repeats)
    # Every rank of every point gets the same threads, or scaling would measure the threads.
    share_cores(max(point.nproc or 1 for point in points))
    with _only_sweep_in(root):
        _await_stragglers(placed)
        interrupted = _run_points(placed, options.retry)
    all_good = print_ranking(placed, root)
    if interrupted:
        say(f"interrupted; to resume, run the same command with output_dir={shlex.quote(str(root))}")
    return EXIT_GOOD if all_good else EXIT_FAILED


@contextmanager
def _only_sweep_in(root: Path) -> Iterator[None]:
    """Two sweeps would slow each other, and both record it."""
    lock = FileLock(root / ".sweep.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise BadInput(f"another sweep is running in {root}") from None
    except NotImplementedError:
        pass  # some cluster file systems have no locks; each point still claims its own folder
    except OSError as error:
        raise BadInput(f"cannot write to {root}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def _await_stragglers(points: Sequence[Point]) -> None:
    """If the last sweep was killed outright, its point may still be storing its verdict."""
    for point in points:
        result = stored_result(point)
        if result and result.owner and local_process(result.owner):
            say(f"waiting for the earlier run of {point.title} to end")
            clock = Stopwatch()
            while local_process(result.owner) and clock.read() < WIND_DOWN_S:
                time.sleep(0.2)


def _run_points(points: Sequence[Point], retry: bool) -> bool:
    """Whether it was interrupted."""
    due = [point for point in points if is_due(stored_result(point), retry)]
    if len(due) < len(points):
        say(f"resuming: {len(due)} of {len(points)} point(s) left to run")
    interruption, start = Interruption().catch(), time.monotonic()
    for done, point in enumerate(due):
        if interruption.received:
            break
        left = timedelta(seconds=round((time.monotonic() - start) / max(done, 1) * (len(due) - done)))
        say(f"[{done + 1}/{len(due)}] {point.title}" + (f" (about {left} left)" if done else ""))
        set_aside(point, stored_result(point))
        supervise(torchrun.command(point.nproc or 1), point, interruption, to_log=True, record_refusal=True)
        result = stored_result(point)
        if result is None:  # every later point would be lost too
            raise BadInput(f"cannot write to {point.folder}; make room, and the same command resumes")
        say(f"    {outcome(result)}")
    return interruption.received is not None
