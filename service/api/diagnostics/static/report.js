// What the reports on kernels have in common.

import { code, note } from "./parts.js";

export const NAMES = { Kernel: (row) => code(row.kernel), Case: (row) => row.case };

export function where({ backend, device, interpreted, dtype, quantization, shape, groups }) {
  const sizes = [`[H, R, D, E, V] = [${shape.join(", ")}]`, groups > 1 && `${groups} groups`];
  const types = [dtype, quantization && `${quantization} weights`];
  const parts = [backend && `${backend} backend`, device, interpreted && "interpreted", ...types, ...sizes];
  return note(parts.filter(Boolean).join(" · "));
}
