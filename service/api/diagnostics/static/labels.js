// The server names a field as its API does, and the page by its label. A control has the API's name, or that as an alias.

const PATH = /\b(?:mask\.)?([a-z_]+)((?:\[\d+\])*)/g;

export const labelOf = (field) => field.labels[0].firstChild.textContent.trim();

export function fieldOf(form, path) {
  const name = path?.replace(/^mask\.|\[.*/g, "");
  return name && [...form.elements].find((field) => field.labels.length && [field.name, field.dataset.alias].includes(name));
}

export function inLabels(form, { message, param }) {
  return message.replace(PATH, (path, name, indices, offset) => {
    const field = fieldOf(form, name);
    // Names such as `start` and `prompt` are words too, and a word is left alone.
    const isCode = /[_.[]/.test(path) || (offset === 0 && path === param);
    if (!field || !isCode) return path;
    const takesOneNumber = Boolean(field.inputMode);
    return labelOf(field) + (indices && !takesOneNumber ? ` (entry ${parseInt(indices.slice(1)) + 1})` : "");
  });
}
