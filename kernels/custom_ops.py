"""The torch custom ops behind `functional.py`: `torch.ops.latentserve.attention` and `torch.ops.latentserve.mla`.

Both run the server's `attend_expanded` kernel on the caller's tensors, where they lie. `functional.py` has the shapes.
A mask comes as the 2-vec form's `visible_rows`, or as a boolean or additive `bias`, or both.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.backend import DTYPES, Backend, get_backend
from latentserve.kernels.batch import Batch, Bias
from latentserve.kernels.dispatch import Shapes

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# `torch.library.custom_op` would add 20 microseconds to each call, for an autograd that these ops do not have.
_library = torch.library.Library("latentserve", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? visible_rows, Tensor? bias, Tensor? sinks, "
    "float? scale, float? softcap, str backend) -> Tensor"
)
_library.define(
    "mla(Tensor q_nope, Tensor q_rope, Tensor latent, Tensor k_rope, Tensor w_k, Tensor w_v, Tensor? visible_rows, "
    "Tensor? bias, float scale, str backend) -> Tensor"
)
attention = torch.ops.latentserve.attention.default
mla = torch.ops.latentserve.mla.default


@torch.library.impl("latentserve::attention", "default", lib=_library)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible_rows: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    backend_name: str,
) -> Tensor:
    backend = _choose_backend(backend_name, query, key, value, visible_rows, bias, sinks)
    tensors = (
        *map(_with_contiguous_rows, (query, key, value)),
        None,
        visible_rows,
        _additive_bias(backend, bias, query, key.shape[2]),
        None if sinks is None else sinks.float().contiguous(),
    )
    return backend.call(_attend, tensors, query.shape[3] ** -0.5 if scale is None else scale, softcap)


@torch.library.impl("latentserve::mla", "default", lib=_library)
def _mla(
    q_nope: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    visible_rows: Tensor | None,
    bias: Tensor | None,
    scale: float,
    backend_name: str,
) -> Tensor:
    """The two projections are torch's, as packing the weights for `project_k_thd` would take longer than the call."""
    backend = _choose_backend(backend_name, q_nope, q_rope, latent, k_rope, w_k, w_v, visible_rows, bias)
    shapes = Shapes(backend, "mla")
    shapes.fit("q_nope", q_nope.shape, "B", "H", "T", "D")
    shapes.fit("q_rope", q_rope.shape, "B", "H", "T", "E")
    shapes.fit("latent", latent.shape, "B", "K", "R")
    shapes.fit("k_rope", k_rope.shape, "B", "K", "E")
    shapes.fit("w_k", w_k.shape, "H", "D", "R")
    shapes.fit("w_v", w_v.shape, "H", "R", "V")
    _check_one_type(shapes, q_nope=q_nope, q_rope=q_rope, latent=latent, k_rope=k_rope, w_k=w_k, w_v=w_v)

    q_latent = _by_head(q_nope, w_k)
    tensors = (
        *map(_with_contiguous_rows, (q_rope, k_rope[:, None], latent[:, None], q_latent)),
        visible_rows,
        _additive_bias(backend, bias, q_nope, latent.shape[1]),
        None,
    )
    out = _by_head(backend.call(_attend, tensors, scale, None), w_v)
    return _empty_result(q_nope, w_v).copy_(out)


@torch.library.register_fake("latentserve::attention", lib=_library)
def _attention_fake(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return _empty_result(query, value)


@torch.library.register_fake("latentserve::mla", lib=_library)
def _mla_fake(
    q_nope: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, w_k: Tensor, w_v: Tensor, *_: object
) -> Tensor:
    return _empty_result(q_nope, w_v)


def _autocast(op: Callable[..., Tensor], num_operands: int, device_type: str, *arguments: Any) -> Tensor:
    """Call an op with its first `num_operands` in autocast's type, as SDPA does. A bias and sinks keep their own."""
    dtype = torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        operands = [tensor.to(dtype) if tensor.dtype in DTYPE_NAMES else tensor for tensor in arguments[:num_operands]]
        return op(*operands, *arguments[num_operands:])


# `torch.library.register_autocast` would cast every tensor, and to one type whatever autocast's is.
for _device_type, _dispatch_key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
    _library.impl("attention", functools.partial(_autocast, attention, 3, _device_type), _dispatch_key)
    _library.impl("mla", functools.partial(_autocast, mla, 6, _device_type), _dispatch_key)


def _attend(
    backend: Backend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_latent: Tensor | None,
    visible_rows: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Check the operands, describe them as a batch, and call the kernel."""
    shapes = Shapes(backend, "attention")
    shapes.fit("query", query.shape, "B", "H", "T", "D")
    shapes.fit("key", key.shape, "B", "G", "K", "D")
    shapes.fit("value", value.shape, "B", "G", "K", "V")
    _check_one_type(shapes, query=query, key=key, value=value)
    batch_size, heads, q_len, _ = query.shape
    kv_len = key.shape[2]
    if sinks is not None:
        shapes.fit("sinks", sinks.shape, "H")
    if visible_rows is None:
        visible_rows = _all_rows(batch_size, q_len, kv_len, query.device)
    shapes.fit("visible_rows", visible_rows.shape, batch_size * kv_len, 2)
    if visible_rows.dtype != torch.int32 or not visible_rows.is_contiguous():
        raise shapes.refusal("visible_rows must be contiguous int32.")

    out = _empty_result(query, value)
    if not out.numel() or not key.numel():
        return out.zero_()
    backend.attend_expanded(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        Batch.unpaged(batch_size, q_len, kv_len, visible_rows, _as_batch_bias(bias, batch_size)),
        scale,
        q_latent=None if q_latent is None else q_latent.transpose(1, 2),
        softcap=softcap,
        sink_logits=sinks,
        out=out.transpose(1, 2).view(batch_size * q_len, heads, -1),
    )
    return out


def _choose_backend(name: str, query: Tensor, *others: Tensor | None) -> Backend:
    device = query.device
    for tensor in others:
        if tensor is not None and tensor.device != device:
            raise ValueError(f"The queries are on {device} and another tensor is on {tensor.device}. Use one device.")
    return _backend_for(name, device, query.dtype, torch.get_num_threads())


@functools.cache
def _backend_for(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Backend:
    if dtype not in DTYPE_NAMES:
        raise ValueError(f"The queries are {dtype}, and the kernels take {', '.join(DTYPES)}.")
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name == "cpu":
        from latentserve.kernels.cpu.backend import CpuBackend  # importing Numba takes half a second
        from latentserve.kernels.cpu.runtime.torch_team import TorchTeam

        backend: Backend = CpuBackend(DTYPE_NAMES[dtype], threads=threads, team_class=TorchTeam)
    else:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            backend = get_backend(name, DTYPE_NAMES[dtype], threads=threads)
    if backend.device != device and not backend.plain_torch:
        raise ValueError(f"The tensors are on {device}, and the {name} backend runs on {backend.device}.")
    return backend


def _check_one_type(shapes: Shapes, **operands: Tensor) -> None:
    if len({tensor.dtype for tensor in operands.values()}) > 1:
        types = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in operands.items())
        raise shapes.refusal(f"the tensors must have one type, but {types}.")


def _empty_result(query: Tensor, value: Tensor) -> Tensor:
    """Allocate [B, H, T, V] with each token's heads together, as a model's next GEMM wants them."""
    batch_size, heads, q_len, _ = query.shape
    return query.new_empty(batch_size, q_len, heads, value.shape[-1]).transpose(1, 2)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply x [B, H, T, C] by weight [H, C, N], which `matmul` would copy for each batch entry."""
    batch_size, _, q_len, _ = x.shape
    return torch.bmm(x.transpose(0, 1).flatten(1, 2), weight).unflatten(1, (batch_size, q_len)).transpose(0, 1)


def _all_rows(batch_size: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """Return the `visible_rows` under which every query sees all the keys of its batch entry."""
    start = torch.arange(batch_size, dtype=torch.int32, device=device) * q_len
    return torch.stack([start + q_len, start], dim=1).repeat_interleave(kv_len, dim=0)


def _additive_bias(backend: Backend, mask: Tensor | None, query: Tensor, kv_len: int) -> Tensor | None:
    """Turn a boolean or additive mask into contiguous fp32 [B or 1, H or 1, T, K]."""
    if mask is None:
        return None
    full_shape = *query.shape[:3], kv_len
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, full_shape, strict=True)):
        raise ValueError(
            f"The mask of shape {list(mask.shape)} does not broadcast to [B, H, T, K] = {list(full_shape)}."
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(
            f"The mask is {mask.dtype}. Give booleans that are true where a key is seen, or floats to add."
        )
    mask = mask.expand(full_shape)
    for axis in (0, 1):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, min(1, mask.shape[axis]))
    if mask.dtype == torch.bool and mask.numel():
        return backend.mask_to_bias(mask, (len(mask), mask.shape[1], query.shape[2], kv_len))
    return mask.float().contiguous()


def _as_batch_bias(bias: Tensor | None, batch_size: int) -> Bias | None:
    if bias is None:
        return None
    num_biases, heads, q_len, kv_len = bias.shape
    head_stride = q_len * kv_len if heads > 1 else 0
    layout = [(entry % num_biases * heads * q_len * kv_len, head_stride) for entry in range(batch_size)]
    return Bias(bias.flatten(), torch.tensor(layout, device=bias.device))
