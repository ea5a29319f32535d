// Reads fields as people type and paste them. What could mean two things is refused, under the field's label.

import { Failure } from "../../static/shared/server.js";
import { labelOf } from "./labels.js";

const GROUPED = /^[1-9]\d{0,2}(,\d{3})+$/;
const SEPARATORS = /[\s,;[\](){}]+/;
const QUOTED = 40; // characters

export const mistake = (field, problem) => new Failure(`${labelOf(field)} ${problem}`, { param: field.name });
const quoted = (word) => `"${word.length > QUOTED ? `${word.slice(0, QUOTED)}…` : word}"`;

// Without invisible characters, quotes, and the marks that only ever group digits; with plain digits and dashes.
function plain(field) {
  return field.value
    .replace(/(?<=\d)[_'’\u2009\u202f](?=\d{3}(?!\d))/g, "")
    .normalize("NFKC")
    .replace(/[\p{Cf}\p{Quotation_Mark}]/gu, "")
    .replace(/\p{Dash}/gu, "-")
    .trim();
}

function whole(field, word) {
  if (!/^\d+(\.0{0,2})?$/.test(word)) throw mistake(field, `has ${quoted(word)}, which is not a whole number from 0 up.`);
  if (Number(word) >= 2 ** 31) throw mistake(field, `has ${quoted(word)}, which is too large.`);
  return Number(word);
}

function filled(field, word) {
  // A number box gives no text when what it holds is not a number.
  if (!word) throw mistake(field, field.validity.badInput ? "is not a number." : "is empty.");
  return word;
}

export const text = (field) => filled(field, field.value);

export function integer(field) {
  const word = filled(field, plain(field));
  return whole(field, GROUPED.test(word.replaceAll(" ", ",")) ? word.replace(/[ ,]/g, "") : word);
}

export function decimal(field) {
  const word = filled(field, plain(field));
  if (GROUPED.test(word)) throw mistake(field, `has ${quoted(word)}, whose comma could be a decimal point or not. Write it without one.`);
  const value = Number(word.replace(",", "."));
  if (!Number.isFinite(value)) throw mistake(field, `has ${quoted(word)}, which is not a number.`);
  return value;
}

// A list's text, in which every comma left parts two numbers. "2,048" is one, as no number is written 048.
// "1,200" is two if it is in brackets, or if 1200 is more than `most`. Otherwise there is no telling.
function listed(field, most) {
  const list = plain(field);
  const joined = list.replace(/\d+(,\d+)+/g, (word) => {
    if (!GROUPED.test(word)) return word;
    const [one, several] = [word.replaceAll(",", ""), word.replaceAll(",", ", ")];
    if (/,0/.test(word)) return one;
    if (/^[[(]/.test(list) || Number(one) > most) return word;
    throw mistake(field, `has ${quoted(word)}, which could be one number or two. Write "${one}" or "${several}".`);
  });
  const [padded] = joined.match(/(?<![\d.])0\d+/) ?? [];
  if (padded) throw mistake(field, `has ${quoted(padded)}, which looks like part of a number. Write each number in one piece.`);
  return joined;
}

const words = (list) => list.split(SEPARATORS).filter(Boolean);

export function integers(field, most) {
  return words(listed(field, most)).map((word) => whole(field, word));
}

export function spans(field, most) {
  const dashed = listed(field, most)
    .replace(/[[(]\s*(\d+)[\s,]+(\d+)\s*[\])]/g, " $1-$2 ")
    .replace(/(?<=\d)\s*(-|:|\.{2,3}|to)\s*(?=\d)/g, "-");
  return words(dashed).map((word) => {
    if (!/^\d+-\d+$/.test(word)) throw mistake(field, `has ${quoted(word)}, which is not a begin and an end from 0 up, such as 0-120.`);
    return word.split("-").map((edge) => whole(field, edge));
  });
}

// Rows of 0 and 1: one on each line, or nested as JSON, NumPy and torch print them.
export function bitRows(field) {
  const grid = plain(field)
    .replace(/^[\w.]+\((.*\]).*$/s, "$1")
    .replace(/true|false/gi, (word) => Number(/^t/i.test(word)))
    .replace(/(?<=\d)\.0*(?!\d)/g, "");
  const rows = grid.split(grid.includes("]") ? "]" : /[\n;]/).map(words).filter((row) => row.length);
  const wrong = rows.flat().find((word) => /[^01]/.test(word));
  if (wrong) throw mistake(field, `has ${quoted(wrong)}, and takes only 0 and 1.`);
  return rows.map((row) => [...row.join("")].map(Number));
}
