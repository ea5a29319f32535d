"""A stage other than the first. As a program, it is one that its machine's first stage has started."""

import gc
import json
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

import torch

from latentserve.service.engine import machine
from latentserve.service.engine.loading.start import backend_for, load_model
from latentserve.service.engine.loading.stock import Stock
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.stages.joining import joined
from latentserve.service.engine.stages.link import Link, StageLost
from latentserve.service.engine.stages.stage import Stage

logger = logging.getLogger("latentserve")


def follow(options: EngineOptions, local_rank: int = 0, folder: str | None = None) -> None:
    """The process ends with the link, whatever it is doing then."""
    if local_rank and torch.cuda.device_count() > local_rank:
        torch.cuda.set_device(local_rank)
    backend = backend_for(options)
    with joined(options, backend, local_rank, folder) as link:
        machine.keep_to_share(local_rank, options.local_stages)
        torch.set_num_threads(backend.threads)
        stock, room, *_ = load_model(options, backend, link)
        stage = Stage(stock, room)
        link.ended.add_done_callback(_leave)
        machine.share_cores(backend)
        machine.give_back_memory()
        gc.freeze()
        threading.Thread(target=_load_what_is_ordered, args=[stock, link], daemon=True).start()
        logger.info("Stage %d is ready: memory_gb=%.2f", link.rank, machine.used_memory(backend.device) / 1e9)
        with suppress(StageLost):
            stage.follow()
        _leave(link.ended)


def _load_what_is_ordered(stock: Stock, link: Link) -> None:
    while not link.ended.done():
        with suppress(Exception):  # the first stage has been told
            stock.order()
        machine.give_back_memory()


def _leave(ended: Future[str]) -> None:
    if ended.result():
        logger.error("%s", ended.result())
    os._exit(bool(ended.result()))


def _leave_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # these go to every stage, and the first one drains
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    settings, *place = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    try:
        follow(EngineOptions(**settings), *place)
    except ValueError as error:
        logger.error("A stage has stopped. %s", error)
    except BaseException:
        logger.exception("A stage has stopped.")
    os._exit(1)
