// What the reports on kernels have in common.

import { code, note } from "./parts.js";

export const NAMES = { Kernel: (row) => code(row.kernel), Case: (row) => row.case };

export function where({ backend, device, interpreted, dtype, shape, groups }) {
  const sizes = [`[H, R, D, E, V] = [${shape.join(", ")}]`, groups > 1 && `${groups} groups`];
  const parts = [backend && `${backend} backend`, device, interpreted && "interpreted", dtype, ...sizes];
  return note(parts.filter(Boolean).join(" · "));
}
