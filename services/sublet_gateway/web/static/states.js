// A GPU's states, by the letter that the gateway sends. Each has a shape as well as a colour, in a box of 10 by 10.

const SQUARE = "M0 0h10v10H0z";

export const STATES = {
  b: { name: "busy", label: "Owner", shape: SQUARE },
  c: { name: "claimed", label: "Claimed", shape: "M5 0l5 10H0z" },
  l: { name: "leased", label: "Lent", shape: "M0 5a5 5 0 1 0 10 0A5 5 0 1 0 0 5z" },
  h: { name: "harvestable", label: "Harvestable", shape: `${SQUARE}M2 2v6h6V2z` },
  i: { name: "idle", label: "Idle", shape: "M0 3.3h10v3.4H0z" },
  q: { name: "quarantined", label: "Quarantined", shape: "M2 0l3 3 3-3 2 2-3 3 3 3-2 2-3-3-3 3-2-2 3-3-3-3z" },
  u: { name: "unknown", label: "Unknown", shape: "M8 0l2 2-8 8-2-2z" },
};

export function glyph(letter) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 10 10");
  svg.setAttribute("class", `glyph ${STATES[letter].name}`);
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", STATES[letter].shape);
  svg.append(path);
  return svg;
}

export function tally(letters) {
  const counts = {};
  for (const letter of letters) counts[letter] = (counts[letter] ?? 0) + 1;
  return counts;
}
