// Turns a file into a picture for a message: `{ name, url }`, where `url` is a data URL.

import { element } from "../shared/elements.js";
import { readDataUrl } from "../shared/files.js";

// Every request carries all of a conversation's pictures, so a few photographs as they were taken would pass the body's limit.
const LARGEST_FILE = 2 ** 20; // bytes
const LONGEST_SIDE = 2048; // pixels
const JPEG_QUALITY = 0.85;
const SERVED_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif", "image/bmp"];

function asJpeg(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(scale * side)));
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // as the server lays what is transparent over white
  pen.fillRect(0, 0, width, height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const goesUnchanged = scale === 1 && file.size <= LARGEST_FILE && SERVED_TYPES.includes(file.type);
  return { name: file.name, url: goesUnchanged ? await readDataUrl(file) : asJpeg(bitmap, scale) };
}
