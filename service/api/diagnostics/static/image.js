// The Image view: where in a picture one layer attends, as it predicts each token of an answer.

import { element } from "../../static/shared/elements.js";
import { readDataUrl } from "../../static/shared/files.js";
import { stream } from "../../static/shared/server.js";
import { visible } from "./attention.js";
import { diagnose } from "./diagnose.js";
import { card, note } from "./parts.js";
import * as typed from "./typed.js";
import { view } from "./view.js";

const LONGEST_SIDE = 640; // pixels of the canvas
const GRID = 160; // cells along each side of the veil
const DARKEST = 0.85; // the veil's opacity where there is no weight

// Each token's weight is spread evenly over its box. Boxes overlap in a model that sees both tiles and the whole picture.
function densities(boxes, weights) {
  const cells = new Float64Array(GRID * GRID);
  boxes.forEach((box, index) => {
    const [left, top, right, bottom] = box;
    const density = (weights[index] ?? 0) / ((right - left) * (bottom - top));
    const [firstColumn, firstRow, endColumn, endRow] = box.map((edge) => Math.round(GRID * edge));
    for (let row = firstRow; row < endRow; row++) {
      for (let column = firstColumn; column < endColumn; column++) cells[row * GRID + column] += density;
    }
  });
  return cells;
}

// A black layer that is clear where the weight is greatest. Most weights are small, so it follows the square root.
function veil(boxes, weights) {
  const cells = densities(boxes, weights);
  const greatest = cells.reduce((most, density) => Math.max(most, density), Number.MIN_VALUE);
  const pixels = new ImageData(GRID, GRID);
  cells.forEach((density, index) => {
    pixels.data[4 * index + 3] = 255 * DARKEST * (1 - Math.sqrt(density / greatest));
  });
  const layer = element("canvas", { width: GRID, height: GRID });
  layer.getContext("2d").putImageData(pixels, 0, 0);
  return layer;
}

function explorer(picture, labels, { boxes, weights }) {
  const scale = LONGEST_SIDE / Math.max(picture.width, picture.height);
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(scale * side));
  const canvas = element("canvas", { width, height, className: "picture", role: "img", ariaLabel: "The picture" });
  const readout = element("p", { className: "note", role: "status" });
  const buttons = labels.map((label, index) =>
    element("button", { type: "button", className: "quiet", onclick: () => choose(index) }, visible(label)),
  );

  function choose(chosen) {
    buttons.forEach((button, index) => (button.ariaPressed = String(index === chosen)));
    const pen = canvas.getContext("2d");
    pen.fillStyle = "white"; // as the server lays what is transparent over white
    pen.fillRect(0, 0, width, height);
    pen.drawImage(picture, 0, 0, width, height);
    pen.drawImage(veil(boxes, weights[chosen]), 0, 0, width, height);
    const total = weights[chosen].reduce((sum, weight) => sum + (weight ?? NaN), 0);
    readout.textContent = `Token ${chosen} ${JSON.stringify(labels[chosen])} gives ${total.toFixed(4)} of its weight to the picture.`;
  }
  choose(0);
  return [element("p", { className: "tokens" }, ...buttons), canvas, readout];
}

async function draw({ fields, signal, show }) {
  const [file] = fields.picture.files;
  if (!file) throw typed.mistake(fields.picture, "has no file.");
  const text = typed.text(fields.prompt);
  const maxTokens = typed.integer(fields.max_tokens);
  if (!maxTokens) throw typed.mistake(fields.max_tokens, "must be at least 1.");
  const layer = typed.integer(fields.layer);
  const heads = fields.heads.value || fields.heads.validity.badInput ? [typed.integer(fields.heads)] : undefined;

  const image = { type: "image_url", image_url: { url: await readDataUrl(file) } };
  const messages = [{ role: "user", content: [image, { type: "text", text }] }];
  const answer = [];
  for await (const event of stream("generate", { messages, max_tokens: maxTokens }, signal)) answer.push(...event.token_ids);
  const { labels, images } = await diagnose("image-attention", { messages, token_ids: answer, layer, heads }, signal);

  const title = `Layer ${layer}, ${heads ? `head ${heads[0]}` : "the mean of all heads"}`;
  const key = note("The picture is clearest where the weight is greatest.");
  show(card(title, ...explorer(await createImageBitmap(file), labels, images[0]), key));
}

export const imageForm = view("image", draw);
