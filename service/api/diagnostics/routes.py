"""The routes under /diagnostics, and their page. `service/diagnostics/` does the work."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from latentserve.kernels.backend import BACKENDS, DTYPES, Backend, get_backend
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Shape
from latentserve.kernels.triton.runtime.policy import CARDS
from latentserve.kernels.triton.runtime.sass import Loop
from latentserve.model.decoder import Decoder
from latentserve.model.lora.adapter import with_adapters
from latentserve.service.api.core.fields import PromptFields
from latentserve.service.api.core.masks import build_mask
from latentserve.service.api.core.prompts import build_request, load_messages, read_prompt, token_text
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.diagnostics import fields
from latentserve.service.api.diagnostics.execution import ConcurrencyLimit, run_between_steps, run_triton_child
from latentserve.service.api.http.encoding import Json, JsonResponse
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.routing import Access, Router, RouteTable
from latentserve.service.api.http.static_files import REVALIDATE, RevalidatedFiles
from latentserve.service.diagnostics import benchmark, check
from latentserve.service.diagnostics.attention_map import attention_weights, token_labels
from latentserve.service.diagnostics.inventory import Inventory, RunInfo, inventory, run_info
from latentserve.service.diagnostics.mask_report import MaskReport, report_mask
from latentserve.service.diagnostics.settings import read_kernels, read_lengths
from latentserve.service.diagnostics.timing import Ceilings
from latentserve.service.diagnostics.trace import TraceReport, trace
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import PromptImage
from latentserve.service.engine.request import Request as EngineRequest
from latentserve.service.engine.validation import check_token_ids
from latentserve.service.engine.weights.loading import dtype_for

STATIC = Path(__file__).with_name("static")
PAGE_HEADERS = REVALIDATE | {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}
MAX_MASK_REPORTS = 4  # at a time. They are cheap, and every other diagnostic runs alone.


class DiagnosticsRoute(BodyRoute):
    task = None  # an encoder has kernels too


router = Router(Access.ADMIN, prefix="/diagnostics", tags=["Diagnostics"], route_class=DiagnosticsRoute)
page_router = Router(Access.PUBLIC, prefix="/diagnostics")


@dataclass(frozen=True)
class ServerInventory(Inventory):
    model: str
    stored_bits: float | None  # bits per weight, if the model's files are quantised
    kv_cache_dtype: str
    default_lengths: dict[str, list[tuple[int, int]]]  # by backend, the queries and keys that a benchmark runs


@dataclass(frozen=True)
class AttentionReport(RunInfo):
    layer: int
    heads: list[int]
    tokens: list[str]
    labels: list[str]  # as `tokens`, but part of a character shows as the whole one, with … on the missing side
    weights: list[list[list[float | None]]]  # [head, query, key]; null where the model gave NaN


@dataclass(frozen=True)
class ImageWeights:
    boxes: list[list[float]]  # each image token's left, top, right and bottom, as fractions of the upright picture
    weights: list[list[float | None]]  # [the answer's token, image token], as the mean of the heads


@dataclass(frozen=True)
class ImageAttentionReport(RunInfo):
    layer: int
    heads: list[int]
    labels: list[str]  # of the answer's tokens
    images: list[ImageWeights]


@dataclass(frozen=True)
class CompiledKernel:
    kernel: str
    steps: list[str]  # the sample steps that launch this build of the kernel, from `STEPS` in `offline.py`
    shared_memory: int
    shared_memory_limit: int
    registers: int
    spills: int
    tensor_cores: bool
    pipelined: bool
    loops: list[Loop]


@dataclass(frozen=True)
class CompileReport:
    device: str
    interpreted: bool
    arch: int
    dtype: str
    shape: list[int]
    groups: int
    results: list[CompiledKernel]


def add_diagnostics(app: FastAPI, routes: RouteTable) -> None:
    app.state.heavy_diagnostics = ConcurrencyLimit(1)
    app.state.mask_reports = ConcurrencyLimit(MAX_MASK_REPORTS)
    metrics = app.state.registry.state.metrics
    metrics.diagnostics_running.set_function(lambda: app.state.heavy_diagnostics.num_running)
    routes.include(router)
    routes.include(page_router)
    routes.mount("/diagnostics/static", RevalidatedFiles(directory=STATIC), Access.PUBLIC)


@page_router.get("", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(STATIC / "index.html", headers=PAGE_HEADERS)


@page_router.get("/", include_in_schema=False)
async def page_with_slash() -> RedirectResponse:
    return RedirectResponse("../diagnostics")  # relative, so that it keeps a proxy's prefix


@router.get("/kernels")
def kernels(service: ServiceDep) -> ServerInventory:
    """Describe the model that `?model=` names, the device, the versions, and each kernel's settings and calls."""
    spec = service.engines.spec
    return ServerInventory(
        **vars(inventory(service.engines.backend, spec.shape, len(spec.layers))),
        model=service.model_name,
        stored_bits=spec.stored_bits.experts or spec.stored_bits.layers or None,
        kv_cache_dtype=service.engine_options.kv_cache_dtype,
        default_lengths={name: list(benchmark.default_lengths(_is_interpreted(name))) for name in BACKENDS},
    )


def _is_interpreted(backend_name: str) -> bool:
    """Whether the backend would run in Triton's interpreter, which is too slow for the engine's thread."""
    return backend_name == "triton" and not torch.cuda.is_available()


def _with_commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


class KernelSelection:
    """The backend, dtype, shape and kernels that a check or a benchmark asks for. The server's are the defaults."""

    def __init__(self, service: Service, body: fields.CheckBody) -> None:
        self.service = service
        configured = service.engine_options.attention_backend
        # A backend of the user's own is found only by its `module:Class`.
        live_name = configured if ":" in configured else service.engines.backend.name
        self.backend_name = live_name if body.backend in (None, "auto") else str(body.backend)
        self.interpreted = _is_interpreted(self.backend_name)
        self.dtype = body.dtype or dtype_for(service.engine_options)
        self.shape: Shape = body.shape_or(service.engines.spec.shape)
        self.kernels = read_kernels(body.kernels)
        self.seed = body.seed

    def backend(self) -> Backend:
        """Return the live backend if it is the one selected, and otherwise make another."""
        live = self.service.engines.backend
        options = self.service.engine_options
        is_live = self.backend_name in (live.name, options.attention_backend)
        if is_live and self.dtype == dtype_for(options):
            return live
        quantization = live.quantization if is_live else None
        return get_backend(self.backend_name, self.dtype, threads=live.threads, quantization=quantization)

    async def run_in_child(self, *command: str) -> Any:
        """Run a `latentserve` command on this selection, and return its report."""
        flags = [
            *("--backend", self.backend_name),
            *("--dtype", self.dtype),
            *("--shape", _with_commas(self.shape)),
            *("--kernels", _with_commas(self.kernels)),
            *("--seed", self.seed),
            *("--threads", 1),
        ]
        return await run_triton_child("latentserve.service", *command, *flags, "--json")


@router.post("/check", response_model=check.CheckReport)
async def check_kernels(body: fields.CheckBody, service: ServiceDep, raw_request: Request) -> Response:
    """Run each kernel beside the reference in float64. With no GPU, `triton` runs in the interpreter."""
    selection = KernelSelection(service, body)
    fields.check_operands(selection.shape, check.LENGTHS, selection.kernels, "shape")

    def run_cases() -> Iterator[check.CheckReport | None]:
        backend = selection.backend()
        results = []
        for result in check.check(backend, selection.shape, selection.kernels, selection.seed):
            results.append(result)
            yield None
        yield check.CheckReport.of(backend, selection.shape, results)

    if selection.interpreted:
        work = selection.run_in_child("check")
    else:
        work = run_between_steps(service.engine_thread, run_cases())
    return JsonResponse(await raw_request.app.state.heavy_diagnostics.run(work))


@router.post("/benchmark", response_model=benchmark.BenchmarkReport)
async def benchmark_kernels(body: fields.BenchmarkBody, service: ServiceDep, raw_request: Request) -> Response:
    """Time each kernel on one batch, beside this machine's measured ceilings and beside torch."""
    selection = KernelSelection(service, body)
    lengths = read_lengths(body.q_lens, body.kv_lens, benchmark.default_lengths(selection.interpreted))
    fields.check_attention_work(selection.shape, lengths)
    fields.check_operands(selection.shape, lengths, selection.kernels, "kv_lens")

    def run_cases() -> Iterator[benchmark.BenchmarkReport | None]:
        inputs = Inputs(selection.backend(), selection.shape, lengths, selection.seed)
        ceilings = Ceilings(**body.ceilings.model_dump()) if body.ceilings else Ceilings.measure(inputs.backend)
        yield None
        results = []
        for result in benchmark.benchmark(inputs, ceilings, selection.kernels):
            results.append(result)
            yield None
        yield benchmark.BenchmarkReport.of(inputs, ceilings, results)

    if selection.interpreted:
        q_lens, kv_lens = zip(*lengths, strict=True)
        command = ["bench", "kernels", "--q-lens", _with_commas(q_lens), "--kv-lens", _with_commas(kv_lens)]
        if body.ceilings:
            command += ["--ceilings", json.dumps(body.ceilings.model_dump())]
        work = selection.run_in_child(*command)
    else:
        work = run_between_steps(service.engine_thread, run_cases())
    return JsonResponse(await raw_request.app.state.heavy_diagnostics.run(work))


@router.post("/mask", response_model=MaskReport)
async def mask(body: fields.MaskBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """Show a mask's two vectors, and the tiles and key columns that the live attention kernel visits under it."""
    lengths = read_lengths(body.q_lens, body.kv_lens)
    backend = service.engines.backend
    fields.check_mask_report(lengths, body.q_tile, body.kv_tile)
    masks = await job.prepare(_sequence_masks, body, [kv_len for _, kv_len in lengths])

    def report() -> Iterator[MaskReport]:
        yield report_mask(backend, lengths, masks, body.q_tile, body.kv_tile)

    work = run_between_steps(service.engine_thread, report())
    return JsonResponse(await raw_request.app.state.mask_reports.run(work))


def _sequence_masks(body: fields.MaskBody, kv_lens: list[int]) -> list[Mask]:
    by_length = {kv_len: build_mask(body.mask, kv_len) for kv_len in set(kv_lens)}
    if any(built.dense is not None and len(built.dense) > 1 for built in by_length.values()):
        raise RequestError("mask", "All heads share their tiles, so send one mask as [query, key].")
    return [by_length[kv_len] for kv_len in kv_lens]


async def _short_request(
    service: Service, job: Job, body: PromptFields, answer: Sequence[int] = (), max_tokens: int = fields.MAX_PROMPT
) -> EngineRequest:
    """Return the request whose prompt is the body's, followed by the tokens of any `answer`."""
    loaded = await load_messages(service, job, body)

    def build() -> EngineRequest:
        prompt = read_prompt(service, body, loaded)
        ids = [*prompt.token_ids, *answer]
        fields.check_limit("prompt" if body.messages is None else "messages", "tokens", len(ids), max_tokens)
        return build_request(service, body, prompt._replace(token_ids=ids), owner=job.owner)

    return await job.prepare(build)


def _served_decoder(service: Service, name: str | None) -> Decoder:
    """Return the decoder that serves a name, with its LoRA adapter if it has one."""
    engine = service.engine
    if engine.executor.num_stages > 1:
        raise ApiError(400, "This diagnostic needs the whole model in one process, and this server has stages.")
    adapter = engine.weights.active.adapters.get(service.check_model(name))
    return with_adapters([engine.weights.registry.adapters[adapter.id]]) if adapter else engine.decoder


@router.post("/attention", response_model=AttentionReport)
async def attention(body: fields.AttentionBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """Return one layer's attention weights for a prompt: exp(score - lse), with the live kernel's log-sum-exp."""
    decoder = _served_decoder(service, body.model)
    request = await _short_request(service, job, body)
    shape = decoder.spec.shape
    heads = body.heads or list(range(shape.heads))
    _check_layer_and_heads(decoder, body.layer, heads)
    num_weights = len(heads) * len(request.prompt) ** 2
    fields.check_limit("heads", "weights (heads x tokens x tokens)", num_weights, fields.MAX_WEIGHTS)
    layers = attention_weights(decoder, request, body.layer, heads, service.engine.image_encoder)
    work = run_between_steps(service.engine_thread, layers)
    weights = await raw_request.app.state.heavy_diagnostics.run(work)
    job.charge(weights.nbytes)
    tokenizer = service.engine.tokenizer
    tokens = [token_text(tokenizer, token_id) for token_id in request.prompt]
    report = {
        "layer": body.layer,
        "heads": heads,
        "tokens": tokens,
        "labels": token_labels(tokenizer, request.prompt) if tokenizer else tokens,
        "weights": (map(_json_row, head) for head in weights),
    }
    return JsonResponse(run_info(decoder.backend, shape) | report)


@router.post("/image-attention", response_model=ImageAttentionReport)
async def image_attention(
    body: fields.ImageAttentionBody, service: ServiceDep, job: JobDep, raw_request: Request
) -> Response:
    """Return the weights that one layer gives to each image's tokens, as it predicts each token of an answer."""
    decoder = _served_decoder(service, body.model)
    answer = body.token_ids
    check_token_ids("token_ids", answer, decoder.spec.vocab_size)
    heads = body.heads or list(range(decoder.spec.shape.heads))
    _check_layer_and_heads(decoder, body.layer, heads)
    # A token is predicted at the one before it, so the answer's last is not run.
    request = await _short_request(service, job, body, answer[:-1], fields.MAX_IMAGE_PROMPT)
    if not request.images:
        raise RequestError("messages", "messages has no image. /diagnostics/attention shows a text's weights.")
    num_weights = len(answer) * len(request.prompt)
    fields.check_limit("token_ids", "weights (the answer's tokens x all tokens)", num_weights, fields.MAX_WEIGHTS)
    fields.check_limit("heads", "scores (heads x weights)", len(heads) * num_weights, fields.MAX_IMAGE_SCORES)

    first_query = len(request.prompt) - len(answer)
    layers = attention_weights(decoder, request, body.layer, heads, service.engine.image_encoder, first_query)
    weights = await raw_request.app.state.heavy_diagnostics.run(run_between_steps(service.engine_thread, layers))
    job.charge(weights.nbytes)

    def of_image(image: PromptImage) -> Json:
        rows = (row[:, image.token_indices].mean(dim=0) for row in weights.transpose(0, 1))
        return {"boxes": image.patches.layout.boxes().round(5).tolist(), "weights": map(_json_row, rows)}

    report = {
        "layer": body.layer,
        "heads": heads,
        "labels": token_labels(service.tokenizer("messages"), answer),
        "images": map(of_image, request.images),
    }
    return JsonResponse(run_info(decoder.backend, decoder.spec.shape) | report)


def _check_layer_and_heads(decoder: Decoder, layer: int, heads: list[int]) -> None:
    spec = decoder.spec
    _check_indices("layer", [layer], len(decoder.layers))
    _check_indices("heads", heads, spec.shape.heads)
    attention_layers = [index for index, mixer in enumerate(spec.mixers) if mixer in spec.attentions]
    if layer not in attention_layers:
        problem = f"Layer {layer} is recurrent, and has no attention weights."
        raise RequestError("layer", f"{problem} Choose from {', '.join(map(str, attention_layers))}.")


def _check_indices(field: str, indices: list[int], count: int) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise RequestError(field, f"{field} has {index}, and the model has 0 to {count - 1}.")


def _json_row(row: torch.Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in row.round(decimals=7).tolist()]


@router.post("/trace", response_model=TraceReport)
async def trace_prompt(body: fields.TraceBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """Report each layer's kernels: their time, their error against the reference, and any value that is not finite."""
    request = await _short_request(service, job, body)
    work = run_between_steps(
        service.engine_thread, trace(_served_decoder(service, body.model), request, service.engine.image_encoder)
    )
    return JsonResponse(await raw_request.app.state.heavy_diagnostics.run(work))


@router.post("/compile", response_model=CompileReport)
async def compile_kernels(body: fields.CompileBody, service: ServiceDep, raw_request: Request) -> Response:
    """Compile every Triton kernel for a card, which need not be there, and report what each would use."""
    if body.arch not in CARDS:
        raise RequestError("arch", f"arch is {body.arch}. Choose from {', '.join(map(str, CARDS))}.")
    *sizes, groups = body.shape_or(service.engines.spec.shape)
    dtype = body.dtype or dtype_for(service.engine_options)
    if dtype not in DTYPES:
        dtype = "bfloat16"
    flags = ["--arch", body.arch, "--dtype", dtype, "--groups", groups, "--shape", *sizes]
    work = run_triton_child("latentserve.kernels.triton.compile", *flags)
    results = await raw_request.app.state.heavy_diagnostics.run(work)
    return JsonResponse(CompileReport(f"sm_{body.arch}", False, body.arch, dtype, sizes, groups, results))
