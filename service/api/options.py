"""The flags of the HTTP server, beside the engine's, and the models that it is given."""

import re
from collections import Counter
from dataclasses import dataclass, field
from ipaddress import ip_network
from itertools import chain

from latentserve.model.loader.names import DEFAULT_SOURCE
from latentserve.service.engine.options import EngineOptions, option
from latentserve.service.logs import LogFormat, LogLevel

ANONYMOUS = "anonymous"  # the name of a caller that has no key
KEY_NAME = re.compile(r"[\w.@+-]{1,64}")
RESERVED_KEY_NAME = re.compile(rf"{ANONYMOUS}|api-key-\d+")


@dataclass(frozen=True)
class KeyOptions:
    """An API key. Each field is a key of the config file's `[keys.NAME]` table."""

    key: str = field(repr=False)
    admin: bool = False
    models: list[str] | None = None  # the models, adapters and encoders that it may use; None for all
    max_concurrent: int | None = field(default=None, metadata={"min": 1})
    tokens_per_minute: int | None = field(default=None, metadata={"min": 1, "max": 2**63 - 1})

    @property
    def secret(self) -> str:
        """The key as a header carries it, with no space around it."""
        return self.key.strip()


@dataclass(frozen=True)
class ServerOptions:
    """Each field but `named_keys` is a flag of `latentserve serve`, and a `LATENTSERVE_` environment variable."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on.", min=0, max=65535)
    ssl_certfile: str | None = option(None, "Serve HTTPS, with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = option(None, "The certificate's private key, unless --ssl-certfile holds that too.")
    served_model_name: str | None = option(
        None, f"The first model's name for clients. By default, MODEL as typed or, with no MODEL, {DEFAULT_SOURCE}."
    )
    api_key: list[str] | None = option(
        None,
        "Require one of these keys, which are admins'; give the flag once for each. LATENTSERVE_API_KEY holds one, and "
        "LATENTSERVE_API_KEYS several, with commas between them.",
        envvar=None,
    )
    max_loaded_models: int | None = option(
        None, "Past this, the least recently used idle model makes room. By default, as many as fit.", min=1
    )
    idle_unload_seconds: float = option(
        300.0, "A model but the first is unloaded after so long without a request; 0 for never.", min=0, max=1e9
    )
    forwarded_allow_ips: str = option("", "Proxies whose X-Forwarded-For is believed: addresses or networks, or *.")
    max_queued_requests: int = option(1024, "Requests that may wait. One more gets a 429.", min=0)
    shutdown_delay: float = option(0.0, "Seconds after SIGTERM in which requests are still taken.", min=0, max=86_400)
    shutdown_timeout: float = option(30.0, "Seconds that requests then have to finish.", min=0, max=86_400)
    stall_timeout: float = option(
        120.0,
        "Seconds that one step may take before /health turns 503, or work on a request before it is ended.",
        min=0,
    )
    diagnostics: bool = option(True, "Serve the diagnostic routes.")
    allowed_origins: str = option("", "Origins whose pages may call the server, with commas between them, or *.")
    root_path: str = option("", "The path prefix that a proxy strips, such as /llm.")
    log_level: LogLevel = option("info", "Above info, requests are not logged. debug adds other libraries' lines.")
    log_format: LogFormat = option("text", "json writes one object a line.")
    dry_run: bool = option(False, "Say what memory the weights and the cache would take, from the config alone.")
    named_keys: dict[str, KeyOptions] = field(default_factory=dict)  # the config file's, by name

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_key or ()):
            raise ValueError("--api-key, or a LATENTSERVE_API_KEY variable, is empty. Give a key, or leave it out.")
        self._check_named_keys()
        if "" in (self.ssl_certfile, self.ssl_keyfile):
            raise ValueError("--ssl-certfile or --ssl-keyfile is empty. Name a file, or leave it out.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile, the certificate that the key is for.")
        for proxy in set(self.proxies) - {"*"}:
            try:
                ip_network(proxy)
            except ValueError as error:
                raise ValueError(f"--forwarded-allow-ips takes addresses and networks, and {error}.") from error
        for origin in self.origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/*\s]+", origin):
                raise ValueError(f"--allowed-origins has {origin!r}. Write an origin like https://app.example:8443.")
        if not re.fullmatch(r"(/[\w.~:@+-]+)*/?", self.root_path, re.ASCII):
            raise ValueError(f"--root-path is {self.root_path!r}. Write a plain path with a leading slash, like /llm.")

    def _check_named_keys(self) -> None:
        secrets = {key.secret for key in self.keys.values()}
        for name, key in self.named_keys.items():
            if name in secrets:
                raise ValueError("A [keys.NAME] has a key as its NAME. Logs show names, so choose another.")
            if not KEY_NAME.fullmatch(name):
                raise ValueError("The NAME of each [keys.NAME] must be 1 to 64 letters, digits and any of _.@+-")
            if RESERVED_KEY_NAME.fullmatch(name):
                raise ValueError(f"[keys.{name}] has a name that the server gives to other callers. Choose another.")
            if not key.secret:
                raise ValueError(f"The key of [keys.{name}] is empty.")
            if not (key.secret.isascii() and key.secret.isprintable()):
                raise ValueError(f"The key of [keys.{name}] must be printable ASCII, or some clients cannot send it.")
        name_by_secret: dict[str, str] = {}
        for name, key in self.keys.items():
            first_name = name_by_secret.setdefault(key.secret, name)
            if first_name != name:
                raise ValueError(f"The keys {first_name} and {name} are the same. Give each its own.")

    @property
    def keys(self) -> dict[str, KeyOptions]:
        """Every key, by name. Those of --api-key are admins', and are named by their order."""
        secrets = dict.fromkeys(key.strip() for key in self.api_key or ())
        unnamed = {f"api-key-{number}": KeyOptions(key, admin=True) for number, key in enumerate(secrets, start=1)}
        return unnamed | self.named_keys

    @property
    def proxies(self) -> list[str]:
        return self.forwarded_allow_ips.replace(",", " ").split()

    @property
    def origins(self) -> list[str]:
        """The allowed origins as browsers spell them: in lower case, with no default port and no trailing slash."""
        given = self.allowed_origins.lower().replace(",", " ").split()
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.removesuffix("/")) for origin in given]


@dataclass(frozen=True)
class ServedModels:
    """The models that a server offers."""

    named: dict[str, EngineOptions]  # by the name that clients use. The first is loaded at the start.
    for_pulled: EngineOptions | None  # the flags for the models that have been pulled, if those are offered too

    @classmethod
    def of(cls, models: list[tuple[str, EngineOptions]], for_pulled: EngineOptions | None = None) -> "ServedModels":
        """Check that each name means one model, and that the models can share a server."""
        model_names = Counter[str]()
        adapter_names = Counter[str]()
        for name, options in models:
            model_names.update({name, *filter(None, [options.embedding_model, options.rerank_model])})
            adapter_names.update(filter(None, options.adapters))
            if options.stages > 1 and len(models) > 1:
                raise ValueError("A server with pipeline stages has one model. Give one, or leave the stages out.")
        if clashes := adapter_names.keys() & model_names.keys():
            raise ValueError(f"--lora names an adapter {min(clashes)}, which is a served model's name.")
        name, count = (model_names + adapter_names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"Two models or adapters have the name {name}. Give each once.")
        return cls(dict(models), for_pulled)

    @property
    def first(self) -> EngineOptions:
        return next(iter(self.named.values()))

    @property
    def names(self) -> set[str]:
        """The names of the given models, and of the adapters and encoders that are loaded with them."""
        beside = [(*options.adapters, options.embedding_model, options.rerank_model) for options in self.named.values()]
        return {*self.named, *filter(None, chain(*beside))}

    @property
    def are_several(self) -> bool:
        return len(self.named) > 1 or self.for_pulled is not None
