"""Progress of slow work. A command draws it on a terminal, and the server reports it to its log and its clients."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TaskID

Item = TypeVar("Item")

_console = Console(stderr=True)
PROGRESS = Progress(console=_console, transient=True, redirect_stdout=False, disable=not _console.is_terminal)


@contextmanager
def progress_task(label: str, total: float | None = None) -> Iterator[TaskID]:
    """Show a task for as long as the block runs."""
    task = PROGRESS.add_task(label, total=total)
    try:
        yield task
    finally:
        PROGRESS.remove_task(task)


def tracked(items: Collection[Item], label: str) -> Iterator[Item]:
    """Yield the items, and show how many are done."""
    with progress_task(label, len(items)) as task:
        for item in items:
            yield item
            PROGRESS.advance(task)


def describe_progress() -> str:
    """Describe the running tasks, as in `Warming up: 25%. Compiling attention_kernel.`, or return an empty string."""
    return " ".join(
        f"{task.description}: {task.percentage:.0f}%." if task.total else f"{task.description}."
        for task in PROGRESS.tasks
    )
