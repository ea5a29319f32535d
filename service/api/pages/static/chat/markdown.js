// Renders a model's Markdown. Three things keep it inert, each without the others: markdown-it escapes HTML and here writes
// no image, DOMPurify keeps only the listed tags and attributes, and the page's Content-Security-Policy allows no other source.

import { element } from "../shared/elements.js";
import highlighter from "../vendor/highlight.min.js";
import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import DOMPurify from "../vendor/purify.es.mjs";
import { copyButton } from "./buttons.js";

const LINKS = /^(https?:\/\/|mailto:)/i;
const LONGEST_HIGHLIGHTED = 20_000; // characters, as a block is highlighted again and again while it streams
const SANITISED = {
  ALLOWED_TAGS: "p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li strong em s a code pre span table thead tbody tr th td".split(" "),
  ALLOWED_ATTR: ["href", "class", "start", "align", "data-language"],
  ADD_URI_SAFE_ATTR: ["start", "align", "data-language"],
  ALLOWED_URI_REGEXP: LINKS,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
const { escapeHtml } = parser.utils;
const { rules } = parser.renderer;
parser.validateLink = (url) => LINKS.test(url);

// Fetching an image would tell its host whatever the model had put in its address. So it is a link, for the reader to follow or not.
rules.image = (tokens, index) => {
  const image = tokens[index];
  return `<a href="${escapeHtml(image.attrGet("src"))}">Image: ${escapeHtml(image.content || image.attrGet("src"))}</a>`;
};

rules.fence = rules.code_block = (tokens, index) => {
  const { content, info } = tokens[index];
  const [language] = info.trim().split(/\s/);
  const highlights = highlighter.getLanguage(language) && content.length <= LONGEST_HIGHLIGHTED;
  const code = highlights ? highlighter.highlight(content, { language }).value : escapeHtml(content);
  return `<pre data-language="${escapeHtml(language)}"><code>${code}</code></pre>`;
};

// markdown-it aligns a column with a `style` attribute, which the policy forbids.
rules.th_open = rules.td_open = (tokens, index) => {
  const cell = tokens[index];
  const side = cell.attrGet("style")?.replace("text-align:", "");
  return side ? `<${cell.tag} align="${side}">` : `<${cell.tag}>`;
};

function addCaption(block) {
  const copy = copyButton("Copy the code", block.textContent.replace(/\n$/, ""));
  const caption = element("div", { className: "caption" }, element("span", {}, block.dataset.language), copy);
  const frame = element("div", { className: "code", dir: "ltr" }, caption);
  block.replaceWith(frame);
  frame.append(block);
}

function blocksOf(text) {
  const fragment = DOMPurify.sanitize(parser.render(text), SANITISED);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  fragment.querySelectorAll("pre").forEach(addCaption);
  return [...fragment.children];
}

// Blocks that have not changed are left in place, so that a reader's selection outlives the next token.
export function showMarkdown(box, text) {
  const shown = [...box.children];
  const blocks = blocksOf(text);
  blocks.forEach((block, index) => {
    if (!shown[index]) box.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  });
  for (const extra of shown.slice(blocks.length)) extra.remove();
}
