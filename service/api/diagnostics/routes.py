"""The routes under /diagnostics."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from latentserve.kernels.backend import BACKENDS, DTYPES, Backend, get_backend
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Shape
from latentserve.kernels.triton.runtime.policy import CARDS
from latentserve.model.adapters.adapter import with_adapters
from latentserve.model.decoder import Decoder
from latentserve.service.api.core.fields import Prompted, build_mask
from latentserve.service.api.core.prompts import ids_of, laid_out, token_text
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.diagnostics import fields
from latentserve.service.api.diagnostics.fields import within
from latentserve.service.api.diagnostics.jobs import Gate, between_steps, in_triton_child
from latentserve.service.api.gateway import PAGE_FILES
from latentserve.service.api.http.encoding import JsonAnswer
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.diagnostics import benchmark, check
from latentserve.service.diagnostics.attention_map import attention_weights, token_labels
from latentserve.service.diagnostics.ceilings import Ceilings
from latentserve.service.diagnostics.inputs import Inputs
from latentserve.service.diagnostics.inventory import Inventory, Setting, inventory, setting
from latentserve.service.diagnostics.mask_report import MaskReport, report_mask
from latentserve.service.diagnostics.settings import read_kernels, read_lengths
from latentserve.service.diagnostics.trace import TraceReport, trace
from latentserve.service.engine import request as engine
from latentserve.service.engine.weights.loading import dtype_for

STATIC = Path(__file__).with_name("static")
PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}
MASKS_AT_ONCE = 4

router = APIRouter(prefix="/diagnostics", tags=["Diagnostics"], route_class=Route)


@dataclass(frozen=True)
class ServerInventory(Inventory):
    model: str
    stored_bits: float | None  # for each weight, if the model's files are quantised
    kv_cache_dtype: str
    default_lengths: dict[str, list[tuple[int, int]]]  # by backend, the queries and keys that a benchmark runs


@dataclass(frozen=True)
class AttentionReport(Setting):
    layer: int
    heads: list[int]
    tokens: list[str]
    labels: list[str]  # the same, but a token that is part of a character shows it, with … where the rest is
    weights: list[list[list[float | None]]]  # [head, query, key]; null where the model gave NaN


@dataclass(frozen=True)
class CompiledKernel:
    kernel: str
    shared_memory: int
    shared_memory_limit: int
    registers: int
    spills: int
    tensor_cores: bool
    pipelined: bool


@dataclass(frozen=True)
class CompileReport:
    device: str
    interpreted: bool
    arch: int
    dtype: str
    shape: list[int]
    groups: int
    results: list[CompiledKernel]


def add_diagnostics(app: FastAPI, dependencies: list[Any]) -> None:
    app.state.heavy, app.state.light = Gate(1), Gate(MASKS_AT_ONCE)
    app.state.service.metrics.diagnostics.set_function(lambda: 1 - app.state.heavy.room)
    app.include_router(router, dependencies=dependencies)
    app.mount(PAGE_FILES.rstrip("/"), StaticFiles(directory=STATIC))


@router.get("", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html", headers=PAGE_POLICY)


@router.get("/", include_in_schema=False)
async def page_with_slash() -> RedirectResponse:
    return RedirectResponse("../diagnostics")  # relative, so that it keeps a proxy's prefix


@router.get("/kernels")
def kernels(service: Served) -> ServerInventory:
    """The model, the device, the versions, and each kernel's launch settings and calls so far."""
    spec = service.engines.spec
    return ServerInventory(
        **vars(inventory(service.engines.backend, spec.shape, len(spec.layers))),
        model=service.model_name,
        stored_bits=spec.stored_bits.experts or spec.stored_bits.layers or None,
        kv_cache_dtype=service.engine_options.kv_cache_dtype,
        default_lengths={name: list(benchmark.default_lengths(_is_interpreted(name))) for name in BACKENDS},
    )


def _is_interpreted(backend: str) -> bool:
    return backend == "triton" and not torch.cuda.is_available()


@dataclass(frozen=True)
class Target:
    """What a check or a benchmark runs on."""

    service: Service
    name: str
    dtype: str
    shape: Shape
    kernels: tuple[str, ...]
    seed: int

    @classmethod
    def of(cls, service: Service, body: fields.CheckBody) -> "Target":
        chosen = service.engine_options.attention_backend  # a backend of the user's own is found only by this
        live = chosen if ":" in chosen else service.engines.backend.name
        name = live if body.backend in (None, "auto") else str(body.backend)
        dtype = body.dtype or dtype_for(service.engine_options)
        shape = body.shape_or(service.engines.spec.shape)
        return cls(service, name, dtype, shape, read_kernels(body.kernels), body.seed)

    @property
    def interpreted(self) -> bool:
        return _is_interpreted(self.name)

    def backend(self) -> Backend:
        live = self.service.engines.backend
        is_live = self.name in (live.name, self.service.engine_options.attention_backend)
        if is_live and self.dtype == dtype_for(self.service.engine_options):
            return live
        quantization = live.quantization if is_live else None
        return get_backend(self.name, self.dtype, threads=live.threads, quantization=quantization)

    async def in_child(self, *command: str) -> Any:
        shape, kernels = ",".join(map(str, self.shape)), ",".join(self.kernels)
        flags = "--backend", self.name, "--dtype", self.dtype, "--shape", shape, "--kernels", kernels
        return await in_triton_child(
            "latentserve.service", *command, *flags, "--seed", self.seed, "--threads", 1, "--json"
        )


@router.post("/check", response_model=check.CheckReport)
async def check_kernels(body: fields.CheckBody, service: Served, http: Request) -> Response:
    """Run each kernel beside the reference in float64. With no GPU, `triton` runs in the interpreter."""
    target = Target.of(service, body)
    fields.check_operands(target.shape, check.LENGTHS, target.kernels, "shape")

    def pieces() -> Iterator[check.CheckReport | None]:
        backend, results = target.backend(), []
        for result in check.check(backend, target.shape, target.kernels, target.seed):
            results.append(result)
            yield None
        yield check.CheckReport.of(backend, target.shape, results)

    work = target.in_child("check") if target.interpreted else between_steps(service.worker, pieces())
    return JsonAnswer(await http.app.state.heavy.run(work))


@router.post("/benchmark", response_model=benchmark.BenchmarkReport)
async def benchmark_kernels(body: fields.BenchmarkBody, service: Served, http: Request) -> Response:
    """Time each kernel on one batch, beside this machine's measured ceilings and beside torch."""
    target = Target.of(service, body)
    default = benchmark.default_lengths(target.interpreted)
    lengths = read_lengths(body.q_lens, body.kv_lens, default)
    fields.check_work(target.shape, lengths)
    fields.check_operands(target.shape, lengths, target.kernels, "kv_lens")

    def pieces() -> Iterator[benchmark.BenchmarkReport | None]:
        inputs, results = Inputs(target.backend(), target.shape, lengths, target.seed), []
        ceilings = Ceilings(**body.ceilings.model_dump()) if body.ceilings else Ceilings.measure(inputs.backend)
        yield None
        for result in benchmark.benchmark(inputs, ceilings, target.kernels):
            results.append(result)
            yield None
        yield benchmark.BenchmarkReport.of(inputs, ceilings, results)

    q_lens, kv_lens = (",".join(map(str, counts)) for counts in zip(*lengths, strict=True))
    command = ["bench", "kernels", "--q-lens", q_lens, "--kv-lens", kv_lens]
    if body.ceilings:
        command += ["--ceilings", json.dumps(body.ceilings.model_dump())]
    work = target.in_child(*command) if target.interpreted else between_steps(service.worker, pieces())
    return JsonAnswer(await http.app.state.heavy.run(work))


@router.post("/mask", response_model=MaskReport)
async def mask(body: fields.MaskBody, service: Served, job: ThisJob, http: Request) -> Response:
    """A mask's two vectors, and the tiles and key columns that the live attention kernel visits under it."""
    lengths, backend = read_lengths(body.q_lens, body.kv_lens), service.engines.backend
    within("q_lens", "pairs of a query and a key", fields.check_batch(lengths), fields.MAX_MASK_PAIRS)
    query_tiles = sum(-(-queries // body.q_tile) for queries, _ in lengths)
    within("kv_tile", "tiles", query_tiles * -(-max(keys for _, keys in lengths) // body.kv_tile), fields.MAX_TILES)

    def masks() -> list[Mask]:
        by_length = {keys: build_mask(body.mask, keys) for keys in {keys for _, keys in lengths}}
        if any(one.dense is not None and len(one.dense) > 1 for one in by_length.values()):
            raise engine.RequestError("mask", "All heads share their tiles, so send one mask as [query, key].")
        return [by_length[keys] for _, keys in lengths]

    def pieces(built: list[Mask]) -> Iterator[MaskReport]:
        yield report_mask(backend, lengths, built, body.q_tile, body.kv_tile)

    return JsonAnswer(await http.app.state.light.run(between_steps(service.worker, pieces(await job.prepare(masks)))))


def _prompt(service: Service, body: Prompted) -> engine.Request:
    ids = ids_of(service, body)
    within("prompt" if body.messages is None else "messages", "tokens", len(ids), fields.MAX_PROMPT)
    return laid_out(service, body, ids)


def _served(service: Service) -> Decoder:
    """With its own adapter, if it has one."""
    if service.engine.executor.num_stages > 1:
        raise ApiError(400, "This diagnostic needs the whole model in one process, and this server has stages.")
    own = service.engine.weights.active.adapters.get("")
    return with_adapters([service.engine.weights.registry.adapters[own.id]]) if own else service.engine.decoder


@router.post("/attention", response_model=AttentionReport)
async def attention(body: fields.AttentionBody, service: Served, job: ThisJob, http: Request) -> Response:
    """One layer's attention weights for a prompt: exp(score - lse), with the live kernel's log-sum-exp."""
    decoder, request = _served(service), await job.prepare(_prompt, service, body)
    shape, heads = decoder.spec.shape, body.heads or list(range(decoder.spec.shape.heads))
    for name, values, count in (("layer", [body.layer], len(decoder.layers)), ("heads", heads, shape.heads)):
        if wrong := [value for value in values if not 0 <= value < count]:
            raise engine.RequestError(name, f"{name} has {wrong[0]}, and the model has 0 to {count - 1}.")
    attending = [number for number, mixer in enumerate(decoder.spec.mixers) if mixer in decoder.spec.attentions]
    if body.layer not in attending:
        problem = f"Layer {body.layer} is recurrent, and has no attention weights."
        raise engine.RequestError("layer", f"{problem} Choose from {', '.join(map(str, attending))}.")
    within("heads", "weights (heads x tokens x tokens)", len(heads) * len(request.prompt) ** 2, fields.MAX_WEIGHTS)
    work = between_steps(service.worker, attention_weights(decoder, request, body.layer, heads))
    weights = await http.app.state.heavy.run(work)
    job.hold(weights.nbytes)
    tokenizer, rows = service.engine.tokenizer, (map(_listed, head) for head in weights)
    tokens = [token_text(tokenizer, id) for id in request.prompt]
    labels = token_labels(tokenizer, request.prompt) if tokenizer else tokens
    report = {"layer": body.layer, "heads": heads, "tokens": tokens, "labels": labels, "weights": rows}
    return JsonAnswer(setting(decoder.backend, shape) | report)


def _listed(row: torch.Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in row.round(decimals=7).tolist()]


@router.post("/trace", response_model=TraceReport)
async def trace_prompt(body: fields.TraceBody, service: Served, job: ThisJob, http: Request) -> Response:
    """For each layer and kernel: the time, the error against the reference, and the first value that is not finite."""
    request = await job.prepare(_prompt, service, body)
    work = between_steps(service.worker, trace(_served(service), request))
    return JsonAnswer(await http.app.state.heavy.run(work))


@router.post("/compile", response_model=CompileReport)
async def compile_kernels(body: fields.CompileBody, service: Served, http: Request) -> Response:
    """Compile every Triton kernel for a card, which need not be there, and report what each would use."""
    if body.arch not in CARDS:
        raise engine.RequestError("arch", f"arch is {body.arch}. Choose from {', '.join(map(str, CARDS))}.")
    shape, dtype = body.shape_or(service.engines.spec.shape), body.dtype or dtype_for(service.engine_options)
    dtype = dtype if dtype in DTYPES else "bfloat16"
    *sizes, groups = shape
    flags = "--arch", body.arch, "--dtype", dtype, "--groups", groups, "--shape", *sizes
    results = await http.app.state.heavy.run(in_triton_child("latentserve.kernels.triton.compile", *flags))
    return JsonAnswer(CompileReport(f"sm_{body.arch}", False, body.arch, dtype, sizes, groups, results))
