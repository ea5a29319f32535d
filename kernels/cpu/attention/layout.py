"""A step's pages, slots and masks, worked out from its sequences' seats. A task takes one sequence."""

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.runtime.jit import Arguments
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import row
from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import Seats


def layout_kernel(a: Arguments, sequence: int, scratch: int) -> None:
    seat, first_row, end_row = a.seated[sequence], a.cu_seqlens_q[sequence], a.cu_seqlens_q[sequence + 1]
    kv_len, pages = a.cu_seqlens_k[sequence + 1] - a.cu_seqlens_k[sequence], row(a.pages, seat)
    shift = end_row - kv_len  # from a token's place to its row
    for page in range(-(-kv_len // a.page_size)):
        row(a.page_table, sequence)[page] = pages[page]
    for token in range(first_row - shift, kv_len):
        written = token >= a.read_only[seat]
        a.slots[token + shift] = pages[token // a.page_size] * a.page_size + token % a.page_size if written else -1

    visible_rows, mask_rows = row(a.visible_rows, a.cu_seqlens_k[sequence]), row(a.mask_rows, seat)
    given, window, sinks = a.mask_length[seat], a.window[seat], a.sinks[seat]
    for key in range(kv_len):
        end, start = FOREVER if key < sinks else key + window, key
        if key < given:
            end, start = mask_rows[2 * key], mask_rows[2 * key + 1]
        visible_rows[2 * key] = max(first_row, min(min(end, key + a.layer_window) + shift, end_row))
        visible_rows[2 * key + 1] = max(first_row, min(start + shift, end_row))


def lay_out(launch: Launcher, seats: Seats, seated: Tensor, batch: Batch) -> None:
    for window, visible_rows in batch.visible_rows.items():
        launch(
            layout_kernel,
            len(seated),
            **vars(seats),
            seated=seated,
            cu_seqlens_q=batch.cu_seqlens_q,
            cu_seqlens_k=batch.cu_seqlens_k,
            page_size=batch.page_size,
            page_table=batch.page_table,
            slots=batch.slots,
            visible_rows=visible_rows,
            layer_window=window or FOREVER,
        )
