"""The server's own settings, beside the engine's."""

from dataclasses import dataclass

from latentserve.service.engine.options import option


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", min=0, max=65535)
    served_model_name: str | None = option(None, "The name that clients use. By default, MODEL as typed.")
    api_key: str | None = option(None, "Require `Authorization: Bearer KEY`.")
    max_queued_requests: int = option(1024, "Requests that may wait. One more gets a 429.", min=0)
    shutdown_delay: float = option(0.0, "Seconds after SIGTERM in which requests are still taken.", min=0)
    shutdown_timeout: float = option(30.0, "Seconds that requests then have to finish.", min=0)
    stall_timeout: float = option(120.0, "Seconds that one step may take before /health turns 503.", min=0)
    diagnostics: bool = option(True, "Serve the diagnostic routes.")
