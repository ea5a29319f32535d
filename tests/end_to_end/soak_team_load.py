"""The part of the team's soak that makes its load: eight keys' requests, and an admin's changes to the server."""

import asyncio
import itertools
import json
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import httpx

from tests.end_to_end.usage import answered_tokens, generating_requests, last_message, other_requests, streamed
from tests.model.adapters import nudged, write_adapter
from tests.model.checkpoints import write_checkpoint
from tests.model.encoders import MEAN, write_encoder
from tests.model.templates import write_fim_tokenizer

PRIVATE = "hush"  # every key and every prompt has this in it
PATIENCE = 1200  # seconds for any one wait, as a busy machine may have to compile kernels
MODELS = {"main": "dense", "moe": "experts", "gqa": "qwen3"}  # with the kind of each one's checkpoint
ADAPTER = "tuned"
ADMINS = {"ops": {"admin": True}, "research": {"admin": True}}
MEMBERS = {
    "app": {"models": ["main"]},
    "evals": {"models": ["moe", "gqa"]},
    "editor": {"max_concurrent": 2},
    "batch": {"tokens_per_minute": 6000},
    "agents": {},
    "guests": {"max_concurrent": 4, "tokens_per_minute": 20_000},
}
KEYS = ADMINS | MEMBERS
# The two later models take turns beside the first. The cache is so small that sequences are preempted.
SERVER = {"log_format": "json", "dtype": "float32", "max_loaded_models": 2, "stall_timeout": PATIENCE}
SERVER |= {"kv_cache_tokens": 576, "max_model_len": 512, "max_num_seqs": 12, "max_queued_requests": 12}
TOKEN_ROUTES = generating_requests("", 1).keys() | other_requests("").keys()
WORDS = ["the", "river", "runs", "through", "a", "town", "and", "under", "its", "bridge", "to", "sea"]


@dataclass
class Exchange:
    """One request, as its client saw it."""

    key_name: str
    secret: str
    route: str
    allowed: set[int]  # the statuses that it may end with, but for a revoked key's 401
    model: str | None
    hung_up: bool = False
    was_dropped: bool = False  # whether the server closed the connection first
    tokens: Counter | None = None  # from its answer's usage, if it got that far


class Team:
    """The server's files, and its clients. `exchanges` has their requests by X-Request-Id, for the log to confirm."""

    def __init__(self, folder):
        self.config = folder / "config.toml"
        self.models = {
            name: write_fim_tokenizer(write_checkpoint(folder / name, kind)) for name, kind in MODELS.items()
        }
        self.updates = [nudged(self.models["main"], folder / "nudged"), self.models["main"]]
        self.adapter = write_adapter(self.models["main"], folder / "adapter")[0]
        self.encoders = {
            "embedding_model": str(write_encoder(folder / "embedding", "bert", MEAN)),
            "rerank_model": str(write_encoder(folder / "rerank", "bert")),
        }
        self.numbers = itertools.count()
        self.secrets = {name: self._new_secret() for name in KEYS}
        self.revoked = set()
        self.exchanges = {}
        self.changes = Counter()
        self.draws = {name: random.Random(name) for name in [*KEYS, "changes"]}
        self.favourite = "moe"  # of the later models, the one that gets most requests
        self._write_config(self._config_text(self.secrets))

    def _new_secret(self):
        return f"sk-{PRIVATE}-{next(self.numbers):012}"

    def _config_text(self, secrets):
        tables = {f"[models.{name}]": {"model": str(folder)} for name, folder in self.models.items()}
        tables["[models.main]"] |= {"enable_weight_updates": True, **self.encoders}
        tables |= {f"[keys.{name}]": {"key": secret, **KEYS[name]} for name, secret in secrets.items()}
        lines = []
        for heading, settings in ({"": SERVER} | tables).items():
            lines += [heading, *(f"{name} = {json.dumps(value)}" for name, value in settings.items())]
        return "\n".join(lines) + "\n"

    def _write_config(self, text):
        draft = self.config.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self.config)

    async def run(self, server, seconds):
        """Load the server for so long, and return once every request has ended."""
        self.process = server.process
        end = time.monotonic() + seconds
        async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, trust_env=False) as self.http:
            await asyncio.gather(self._change_things(end), *(self._use(name, end) for name in KEYS))
            # Memory is then measured with the same models loaded each time.
            await self._send("ops", "/generate", {"model": "moe", "prompt": PRIVATE, "max_tokens": 1}, {200})

    async def _send(self, name, route, body, allowed, *, secret=None, leave_after=None):
        """Send a request, or with no body a GET. Returns its status, or None if no whole response came."""
        client_id = f"soak-{next(self.numbers)}"
        model = body.get("model") if body else None
        exchange = self.exchanges[client_id] = Exchange(name, secret or self.secrets[name], route, allowed, model)
        headers = {"Authorization": f"Bearer {exchange.secret}", "X-Request-Id": client_id}
        try:
            async with asyncio.timeout(leave_after):
                response = await self.http.request("POST" if body else "GET", route, json=body, headers=headers)
        except TimeoutError:
            exchange.hung_up = True
            return None
        except httpx.TransportError:
            exchange.was_dropped = True
            return None
        if response.status_code == 200 and route in TOKEN_ROUTES:
            message = last_message(response.text)
            if not message.get("error"):
                exchange.tokens = answered_tokens(route, message)
        return response.status_code

    # What the keys ask for

    async def _use(self, name, end):
        draw = self.draws[name]
        while time.monotonic() < end:
            request = self._misplace_secret if draw.random() < 0.05 else self._ask
            await asyncio.gather(*(request(name, draw) for _ in range(draw.choice([1, 1, 1, 2, 6]))))
            await asyncio.sleep(draw.uniform(0, 3))

    async def _ask(self, name, draw):
        hangs_up = draw.random() < 0.15
        shared_words = WORDS * draw.randrange(3)  # for the prefix cache
        text = " ".join([PRIVATE, *shared_words, *draw.choices(WORDS, k=draw.randrange(1, 30))])
        generating = generating_requests(text, max_tokens=200 if hangs_up else draw.randrange(1, 24))
        route, body = draw.choice(list((generating | other_requests(text)).items()))
        model = None
        if route not in ("/v1/embeddings", "/v1/rerank"):
            model = self._choose_model(name, draw)
            body = body | {"model": model}
        if route in generating:
            body = body | {"seed": draw.randrange(1000), "priority": draw.randrange(3)}
            body = streamed(route, body) if draw.random() < 0.5 else body
        if route == "/v1/responses":
            body = body | {"store": draw.random() < 0.1}
        leave_after = draw.uniform(0, 0.3) if hangs_up else None
        await self._send(name, route, body, _allowed_statuses(name, model), leave_after=leave_after)

    def _choose_model(self, name, draw):
        """Mostly one that the key may use, and of the later two the favourite, so that each load serves many."""
        weights = {"main": 100, ADAPTER: 20, "moe": 1, "gqa": 1} | {self.favourite: 100}
        for model in weights.keys() - KEYS[name].get("models", weights):
            weights[model] /= 10
        return draw.choices(list(weights), list(weights.values()))[0]

    async def _misplace_secret(self, name, draw):
        """Put a key where a careless client might."""
        secret = self.secrets[name]
        route, body = draw.choice(
            [
                (f"/{secret}", None),
                (f"/v1/responses/{secret}?key={secret}", None),
                ("/generate", {"prompt": PRIVATE, "model": secret}),
                ("/generate", {"prompt": PRIVATE, secret: 1}),
            ]
        )
        await self._send(name, route, body, {400, 404, 429})

    # What the admins change

    async def _change_things(self, end):
        draw = self.draws["changes"]
        changes = [self._update_weights, self._load_adapter, self._unload_adapter]
        changes += [self._revoke_key, self._reload_wrong_file, self._switch_model]
        while time.monotonic() < end:
            change = draw.choice(changes)
            await change(draw)
            self.changes[change.__name__.strip("_")] += 1
            await asyncio.sleep(draw.uniform(0, 4))

    async def _update_weights(self, draw):
        body = {"model_path": str(draw.choice(self.updates))}
        await self._send("agents", "/update_weights_from_disk", body, {403})
        await self._send("ops", "/update_weights_from_disk", body, {200, 429})

    async def _load_adapter(self, _):
        body = {"lora_name": ADAPTER, "lora_path": str(self.adapter), "load_inplace": True}
        await self._send("research", "/v1/load_lora_adapter", body, {200, 429})

    async def _unload_adapter(self, _):
        await self._send("research", "/v1/unload_lora_adapter", {"lora_name": ADAPTER}, {200, 404, 429})

    async def _revoke_key(self, draw):
        """Give a member a new key. Its requests go on with the old one until the new one works."""
        name = draw.choice(list(MEMBERS))
        old_secret = self.secrets[name]
        secrets = self.secrets | {name: self._new_secret()}
        self.revoked.add(old_secret)
        self._reload(self._config_text(secrets))
        async with asyncio.timeout(PATIENCE):
            while await self._send(name, "/v1/models", None, {200, 401}, secret=secrets[name]) != 200:
                await asyncio.sleep(0.1)
        self.secrets = secrets
        await self._send(name, "/v1/models", None, {401}, secret=old_secret)

    async def _reload_wrong_file(self, draw):
        """Each of these files would revoke every member, whose later requests show that it did not."""
        admins = self._config_text({name: self.secrets[name] for name in ADMINS})
        secret = self.secrets["agents"]
        wrong_files = [
            f"{admins}[keys.unquoted]\nkey = {secret}\n",
            f'{admins}[keys.misspelt]\nkey = "{secret}"\nadmn = true\n',
            f'{admins}[keys.negative]\nkey = "{secret}"\nmax_concurrent = -1\n',
            self._config_text({}),
        ]
        self._reload(draw.choice(wrong_files))

    async def _switch_model(self, _):
        self.favourite = "gqa" if self.favourite == "moe" else "moe"

    def _reload(self, text):
        self._write_config(text)
        self.process.send_signal(signal.SIGHUP)


def _allowed_statuses(name, model):
    """What a good request may get. With no `model`, it is for an encoder."""
    if model not in KEYS[name].get("models", [model]):
        return {404, 429}
    return {200, 429} | ({404} if model == ADAPTER else set())
