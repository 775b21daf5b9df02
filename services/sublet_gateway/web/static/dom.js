// Building the page. Strings only ever become text nodes, and the page's policy refuses any that would be parsed.

export const $ = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

// Give `parent` these children, touching only what differs, so that focus, selection and a click in progress survive.
// A control that has moved, as a job does when a newer one comes, is found again by its `data-key`.
export function fill(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  patch(parent, children);
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

function patch(parent, children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) patch(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

// A heading is its text, or its text and the classes of its column.
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return whenEmpty && el("p", { class: "empty" }, whenEmpty);
  const columns = headings.map((heading) => [heading].flat());
  const cell = (content, at) => el("td", { class: columns[at][1] ?? "" }, content ?? "–");
  return el(
    "table",
    {},
    el("thead", {}, el("tr", {}, columns.map(([text, kind]) => el("th", { scope: "col", class: kind ?? "" }, text)))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell)))),
  );
}

export const badge = (word) => el("span", { class: `badge ${word}` }, word.replaceAll("_", " "));

export const jobLink = (id, text = id, key = id) => el("button", { class: "link", "data-job": id, "data-key": key }, text);
