"""Background work on daemon threads. A stuck thread of ``ThreadPoolExecutor`` would keep the process alive."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_NAME = "ray-resilience"


def in_background(function: Callable[..., Result], *args: Any) -> Future[Result]:
    """Run a function on a new daemon thread."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name=_NAME).start()
    return future


def running() -> set[threading.Thread]:
    """Return the threads of ``in_background`` that have not ended."""
    return {thread for thread in threading.enumerate() if thread.name == _NAME and thread.is_alive()}


def finishes(future: Future[Any], within_s: float | None) -> bool:
    """Wait for a future. Unlike ``result``, this tells a late job from one that raised ``TimeoutError``."""
    return bool(wait([future], timeout=within_s).done)


def map_in_parallel(function: Callable[[Item], Result], items: Iterable[Item], width: int = 8) -> list[Result]:
    """Map in order on up to ``width`` threads. After a failure, begin no new item and raise once all have stopped."""
    queue = deque(enumerate(items))
    results: list[Any] = [None] * len(queue)

    def work() -> None:
        while True:
            try:
                position, item = queue.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException:
                queue.clear()
                raise

    workers = [in_background(work) for _ in range(min(width, len(queue)))]
    wait(workers)
    for worker in workers:
        worker.result()
    return results
