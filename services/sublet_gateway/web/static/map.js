// The fleet by state: a tile for each GPU of a small one, and a canvas for a large one.

import { $, el, fill, setText } from "./dom.js";
import { plural } from "./format.js";
import { STATES, glyph, tally } from "./states.js";

// The gateway puts every GPU of a fleet this small on the timeline.
const TILED_GPUS = 32;
const MARGIN = 3;

let nodes = [];
let states = "";
let details = new Map();
let only = null;
let chosen = 0;
let pointed = 0;
let grid = null;
// The map without its outlines, so that moving those does not draw every GPU again.
let picture = null;
let onChoose;

const lettersOf = (node) => states.slice(node.first, node.first + node.size);

export function showLayout(layout) {
  const name = nodes[chosen]?.name;
  let next = 0;
  nodes = layout.map(([name, size, simulated]) => ({ name, size, simulated, first: (next += size) - size }));
  pointed = chosen = Math.max(nodes.findIndex((node) => node.name === name), 0);
  const simulated = nodes.reduce((sum, node) => sum + node.size * node.simulated, 0);
  setText("size", `${plural(next, "GPU")} on ${plural(nodes.length, "node")}`);
  setText("simulated", simulated === next ? "simulated" : `${simulated.toLocaleString()} simulated`);
  $("simulated").hidden = !simulated;
  states = "u".repeat(next);
}

export function showStates(letters) {
  states = letters;
  draw();
}

export function showDetails(gpus) {
  details = new Map(gpus.map((gpu) => [`${gpu.node} ${gpu.index}`, gpu]));
  if (states.length <= TILED_GPUS) draw();
}

export function draw() {
  const counts = tally(states);
  const tiled = states.length <= TILED_GPUS;
  fill(
    $("legend"),
    Object.entries(STATES).map(([letter, { label }]) => {
      const attributes = { "data-key": letter, "aria-pressed": only === letter, class: counts[letter] ? "" : "none" };
      return el("button", attributes, glyph(letter), label, el("b", {}, (counts[letter] ?? 0).toLocaleString()));
    }),
  );
  $("map").hidden = $("pointed").hidden = $("find").hidden = tiled;
  const nothing = el("p", { class: "empty" }, "No node has reported any GPUs yet.");
  fill($("tiles"), !nodes.length ? nothing : tiled ? nodes.map(tilesOf) : []);
  if (!tiled) paint();
}

function tilesOf(node) {
  const tiles = [...lettersOf(node)].map((letter, index) => {
    const gpu = details.get(`${node.name} ${index}`);
    const { name, label } = STATES[letter];
    const reason = gpu?.state === name ? gpu.reason : "";
    return el(
      "li",
      { class: `tile ${name}${only && only !== letter ? " faded" : ""}`, title: [gpu?.model, reason].filter(Boolean).join(": ") },
      el("span", { class: "quiet small" }, `GPU ${index}`),
      el("b", {}, glyph(letter), label),
      el("span", { class: "reason quiet small" }, reason),
    );
  });
  return el("div", {}, el("h3", {}, node.name, node.simulated && el("span", { class: "quiet" }, " · simulated")), el("ul", {}, tiles));
}

// The largest cells with which every node fits on about half a screen.
function measure(width) {
  const most = nodes.reduce((size, node) => Math.max(size, node.size), 1);
  const across = most <= 2 ? most : Math.ceil(Math.sqrt(most * 2));
  const down = Math.ceil(most / across);
  for (let cell = 22; ; cell--) {
    const gap = Math.ceil(cell / 2);
    const columns = Math.max(Math.floor((width - 2 * MARGIN + gap) / (across * cell + gap)), 1);
    const stepY = down * cell + gap;
    const height = Math.ceil(nodes.length / columns) * stepY + 2 * MARGIN;
    const stepX = (width - 2 * MARGIN + gap) / columns;
    if (height <= 560 || cell <= 4) return { cell, side: cell - Math.ceil(cell / 8), across, down, columns, stepX, stepY, height };
  }
}

function corner(at) {
  return [MARGIN + Math.floor((at % grid.columns) * grid.stepX), MARGIN + Math.floor(at / grid.columns) * grid.stepY];
}

function paint() {
  const canvas = $("map");
  const width = canvas.clientWidth;
  if (!width) return;
  grid = measure(width);
  const { cell, across } = grid;
  canvas.style.height = `${grid.height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(grid.height * devicePixelRatio);
  picture = new OffscreenCanvas(canvas.width, canvas.height);
  const pen = picture.getContext("2d");
  const style = getComputedStyle(canvas);
  const stamps = {};
  for (const [letter, { name, shape }] of Object.entries(STATES)) {
    const pixels = Math.round(grid.side * devicePixelRatio);
    const stamp = (stamps[letter] = new OffscreenCanvas(pixels, pixels)).getContext("2d");
    stamp.scale(pixels / 10, pixels / 10);
    stamp.globalAlpha = only && only !== letter ? 0.1 : 1;
    stamp.fillStyle = style.getPropertyValue(`--${name}`);
    stamp.fill(new Path2D(shape), "evenodd");
  }
  nodes.forEach((node, at) => {
    const [left, top] = corner(at);
    for (let index = 0; index < node.size; index++) {
      const place = [left + (index % across) * cell, top + Math.floor(index / across) * cell];
      pen.drawImage(stamps[states[node.first + index]], ...place.map((it) => Math.round(it * devicePixelRatio)));
    }
  });
  outline();
}

function outline() {
  const { cell, side, across, down } = grid;
  const pen = $("map").getContext("2d");
  pen.reset();
  pen.drawImage(picture, 0, 0);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.strokeStyle = getComputedStyle($("map")).color;
  for (const [at, thickness] of [[pointed, 1], [chosen, 2]]) {
    const [left, top] = corner(at);
    pen.lineWidth = thickness;
    pen.strokeRect(left - 2, top - 2, (across - 1) * cell + side + 4, (down - 1) * cell + side + 4);
  }
  const node = nodes[pointed];
  const counts = Object.entries(tally(lettersOf(node))).map(([it, count]) => `${count} ${STATES[it].label.toLowerCase()}`);
  setText("pointed", `${node.name}${node.simulated ? " (simulated)" : ""}: ${counts.join(", ")}. Each block is a node; choose one for its timeline.`);
}

function point(at, choose) {
  if (!nodes[at] || (at === pointed && !choose)) return;
  pointed = at;
  if (choose && chosen !== at) onChoose(nodes[(chosen = at)].name);
  outline();
}

export function start(whenChosen) {
  onChoose = whenChosen;
  const under = ({ offsetX, offsetY }) =>
    Math.floor((offsetY - MARGIN) / grid.stepY) * grid.columns +
    Math.min(Math.max(Math.floor((offsetX - MARGIN) / grid.stepX), 0), grid.columns - 1);
  $("map").onpointermove = (event) => point(under(event));
  $("map").onpointerleave = () => point(chosen);
  $("map").onclick = (event) => point(under(event), true);
  $("map").onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columns, ArrowDown: grid.columns, Enter: 0, " ": 0 }[event.key];
    if (step === undefined) return;
    event.preventDefault();
    point(pointed + step, step === 0);
  };
  $("find").oninput = ({ target: { value } }) => {
    const exact = nodes.findIndex((node) => node.name === value);
    const at = exact < 0 ? nodes.findIndex((node) => node.name.includes(value)) : exact;
    if (at < 0) setText("pointed", `No node's name has "${value}" in it.`);
    else point(at, true);
  };
  $("legend").onclick = ({ target }) => {
    const letter = target.closest("button")?.dataset.key;
    if (!letter) return;
    only = only === letter ? null : letter;
    draw();
  };
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
}
