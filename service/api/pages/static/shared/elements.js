// Makes elements. Strings only ever become text nodes, so prompts and tokens cannot become markup.

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Writes to a live region. A screen reader repeats whatever is written there, changed or not.
export function say(region, text) {
  if (region.textContent !== text) region.textContent = text;
}
