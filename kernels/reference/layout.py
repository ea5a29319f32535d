"""A step's pages, slots and masks, worked out from its sequences' seats in plain torch."""

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import Seats


def lay_out(seats: Seats, seated: Tensor, batch: Batch) -> None:
    for index, (seat, (rows, keys)) in enumerate(zip(seated.tolist(), batch.spans(), strict=True)):
        q_len, kv_len, size = batch.q_lens[index], batch.kv_lens[index], batch.page_size
        pages, tokens = -(-kv_len // size), torch.arange(kv_len - q_len, kv_len, device=seated.device)
        batch.page_table[index, :pages] = seats.pages[seat, :pages]
        slots = seats.pages[seat, tokens.clamp(min=0) // size].long() * size + tokens % size
        batch.slots[rows] = slots.masked_fill(tokens < seats.read_only[seat], -1)

        key, given = torch.arange(kv_len, device=seated.device), min(int(seats.mask_length[seat]), kv_len)
        bounds = torch.stack([torch.where(key < seats.sinks[seat], FOREVER, key + seats.window[seat]), key], dim=1)
        bounds[:given] = seats.mask_rows[seat, :given]
        for window, visible_rows in batch.visible_rows.items():
            end, start = bounds[:, 0].minimum(key + (window or FOREVER)), bounds[:, 1]
            visible_rows[keys] = torch.stack([end, start], dim=1).clamp(kv_len - q_len, kv_len) + rows.stop - kv_len
