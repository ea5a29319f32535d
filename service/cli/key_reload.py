"""Reading the config file's keys again, on SIGHUP."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from latentserve.service.api.core.state import ServerState
from latentserve.service.api.options import KeyOptions, ServedModels, ServerOptions

ReadSettings = Callable[[], tuple[ServedModels, ServerOptions]]

logger = logging.getLogger("latentserve")


async def reload_keys(state: ServerState, models: ServedModels, read_settings: ReadSettings) -> None:
    """Give the server the keys that a restart would. If the file is wrong, log why and change nothing."""
    try:
        new_models, new_options = await asyncio.to_thread(read_settings)
    except Exception as error:  # no file may stop the server
        logger.error("The keys were not changed. %s", error, exc_info=not isinstance(error, ValueError))
        return
    keys = new_options.keys
    if not keys:
        logger.error("The keys were not changed. The config file has none, which would let everyone in.")
        return
    old_callers = state.keys.callers
    state.replace_keys(keys)
    revoked = [caller.name for owner, caller in old_callers.items() if owner not in state.keys.callers]
    logger.info("Reloaded the keys: %s. Revoked: %s.", ", ".join(keys), ", ".join(revoked) or "none")
    warn_of_unknown_models(keys, models)
    if new_models != models or _without_keys(new_options) != _without_keys(state.options):
        logger.warning("The config file's other settings have changed too, and those need a restart.")


def warn_of_unknown_models(keys: dict[str, KeyOptions], models: ServedModels) -> None:
    """Warn of a name in a key's `models` that may be misspelt. It is no error, as an adapter may be loaded later."""
    if models.for_pulled:  # any name may be pulled
        return
    for name, key in keys.items():
        for model in sorted(set(key.models or ()) - models.names):
            logger.warning("[keys.%s] names the model %r, which the server was not started with.", name, model)


def _without_keys(options: ServerOptions) -> ServerOptions:
    return replace(options, api_key=None, named_keys={})
