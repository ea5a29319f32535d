"""Eight keys share three tiny models on loopback, while weights, adapters and keys change. It is too long for a test.

python -m tests.end_to_end.soak_team MINUTES [FOLDER]

The load is seeded, and comes in rounds. After each, the idle server's pages, counters and log are checked against what
its clients saw. FOLDER, by default build/soak, gets the server's log and a copy of what is printed. Any fault exits 1.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import psutil

from tests.end_to_end.repository import ROOT
from tests.end_to_end.servers import serving
from tests.end_to_end.soak_team_load import ADAPTER, KEYS, PATIENCE, PRIVATE, Team
from tests.end_to_end.usage import counted_tokens, logged_tokens

ROUND_SECONDS = 30
SETTLE_SECONDS = 120  # for the server to finish with clients that have left
MAX_GROWTH = 0.03  # of anonymous memory, from the second quarter of the rounds to the last
IDLE_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_memory_bytes")


class Audit:
    """Reads the server's log as it grows, and holds it and the metrics to the clients' account."""

    def __init__(self, server, team, report):
        self.server = server
        self.team = team
        self.report = report
        self.faults = Counter()
        self.statuses = Counter()
        self.logged = defaultdict(Counter)  # tokens, by the key's name
        self.answered = Counter()  # the tokens in answers' usage
        self.cut_short = Counter()  # those of requests that were cancelled or failed
        self._log_offset = 0

    def fault(self, kind, evidence):
        self.faults[kind] += 1
        if self.faults[kind] <= 5:
            self.report(f"FAULT, {kind}: {evidence}")

    def check_idle_server(self):
        deadline = time.monotonic() + SETTLE_SECONDS
        while (unsettled := self._unsettled()) and time.monotonic() < deadline:
            time.sleep(0.5)
        for kind, evidence in unsettled.items():
            self.fault(kind, evidence)

    def _unsettled(self):
        """What is wrong, unless the server is still ending some request."""
        self._read_log()
        counted = {name: counted_tokens(self.server, key=name) for name in KEYS}
        total = self.answered + self.cut_short
        by_model = self.server.metric("prompt_tokens_total"), self.server.metric("generation_tokens_total")
        found = {
            "held while idle": {name: value for name in IDLE_GAUGES if (value := self.server.metric(name))},
            "not logged": [client_id for client_id, exchange in self.team.exchanges.items() if not exchange.hung_up],
            "a key's counter": {name: counted[name] for name in KEYS if counted[name] != self.logged[name]},
            "the models' counters": by_model if by_model != (total["prompt"], total["completion"]) else None,
        }
        return {kind: evidence for kind, evidence in found.items() if evidence}

    def _read_log(self):
        with self.server.log.open("rb") as log:
            log.seek(self._log_offset)
            *lines, unfinished = log.read().split(b"\n")
            self._log_offset = log.tell() - len(unfinished)
        for line in map(bytes.decode, lines):
            if PRIVATE in line:
                self.fault("a key or a prompt in the log", line)
            try:
                fields = json.loads(line)
            except ValueError:
                self.fault("not JSON", line)
                continue
            if "traceback" in fields or fields["logger"] != "latentserve":
                self.fault("a traceback or a library's warning", line)
            if "route" in fields:
                self._check_request(fields)

    def _check_request(self, fields):
        status = fields["status"]
        tokens = logged_tokens(fields)
        self.statuses[status] += 1
        self.logged[fields["key"]] += tokens
        if status >= 500:
            self.fault("5xx", fields)
        exchange = self.team.exchanges.pop(fields.get("client_id"), None)
        if exchange is None:
            self.fault("a line for no request, or a second one", fields)
            return
        is_revoked = status == 401 and exchange.secret in self.team.revoked
        # The engine refuses a request whose adapter was unloaded after the route had found it.
        lost_adapter = exchange.model == ADAPTER and status == 400 and fields.get("param") == "model"
        if not (status in exchange.allowed or is_revoked or lost_adapter or (status == 499 and exchange.hung_up)):
            self.fault("an unexpected status", (fields, exchange))
        if exchange.was_dropped and not is_revoked:
            self.fault("a dropped connection", (fields, exchange))
        if fields["key"] != exchange.key_name and (tokens.total() or fields["key"] != "anonymous"):
            self.fault("the wrong key's name", (fields, exchange))
        if exchange.tokens is not None:
            self.answered += exchange.tokens
            if tokens != exchange.tokens:
                self.fault("the log differs from usage", (fields, exchange))
        elif status != 200 or exchange.hung_up:
            self.cut_short += tokens
        elif tokens.total():
            self.fault("an answer with no usage", (fields, exchange))

    def check_memory(self, sizes):
        """The first quarter is left out, as caches fill in it."""
        quarter = max(1, len(sizes) // 4)
        early = median(sizes[quarter : 2 * quarter] or sizes)
        late = median(sizes[-quarter:])
        self.report(f"Anonymous memory went from {early / 1e6:.0f} MB to {late / 1e6:.0f} MB.")
        if late > early * (1 + MAX_GROWTH):
            self.fault("memory grows", f"by over {MAX_GROWTH:.0%}")


def anonymous_memory(pid):
    """Resident memory without the pages of files, as the system may drop those, and that would hide a leak."""
    info = psutil.Process(pid).memory_info()
    return info.rss - info.shared


def soak(server, team, minutes, report):
    """Returns the number of faults of each kind."""
    server.headers["Authorization"] = f"Bearer {team.secrets['ops']}"
    audit = Audit(server, team, report)
    sizes = []
    start = time.monotonic()
    while time.monotonic() - start < 60 * minutes:
        asyncio.run(team.run(server, ROUND_SECONDS))
        audit.check_idle_server()
        sizes.append(anonymous_memory(server.process.pid))
        report(
            f"{(time.monotonic() - start) / 60:5.1f} min, {sizes[-1] / 1e6:.1f} MB,"
            f" {server.metric('model_loads_total'):.0f} loads, {audit.faults.total()} faults,"
            f" statuses {dict(sorted(audit.statuses.items()))}"
        )
    audit.check_memory(sizes)
    report(f"Changes: {dict(team.changes)}")
    report(f"Preemptions in the models that are loaded: {server.metric('num_preemptions_total'):.0f}")
    report(f"Tokens in answers' usage: {dict(audit.answered)}")
    report(f"Tokens of requests cut short: {dict(audit.cut_short)}")
    report(f"Tokens in the counters: {dict(counted_tokens(server))}")
    return audit.faults


def main(minutes, folder=ROOT / "build/soak"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as files, (folder / "progress.txt").open("w") as progress:

        def report(line):
            for output in (sys.stdout, progress):
                print(line, file=output, flush=True)

        team = Team(Path(files))
        with serving(f"--config={team.config}", folder / "server.log", start_seconds=PATIENCE) as server:
            faults = soak(server, team, float(minutes), report)
        report(f"FAILED: {dict(faults)}" if faults else "Passed.")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
