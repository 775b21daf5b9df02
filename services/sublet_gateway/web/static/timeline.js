// A lane for each GPU. Kinds of stretch differ in height and pattern, as well as in colour.

import { $, el, fill, setText } from "./dom.js";
import { clock, duration } from "./format.js";

const KINDS = { owner: "Owner", free: "Idle", guest: "Guest", evicted: "Evicted, not saved", quarantined: "Quarantined" };
const KIND_OF = { busy: "owner", claimed: "owner", idle: "free", harvestable: "free", quarantined: "quarantined" };
const TICKS = 5;

export function showLanes({ since, until, lanes }) {
  const nodes = new Set(lanes.map((lane) => lane.gpu.node));
  const simulated = lanes.some((lane) => lane.gpu.simulated) ? " · simulated" : "";
  setText("timeline-of", nodes.size === 1 ? [...nodes][0] + simulated : "");
  fill($("key"), Object.entries(KINDS).map(([kind, label]) => el("span", {}, el("i", { class: `span ${kind}` }), label)));
  if (!lanes.length) return fill($("lanes"), el("p", { class: "empty" }, "Nothing has been recorded yet."));

  function span([start, end, kind, job]) {
    const title = `${KINDS[kind]}${job ? `, job ${job}` : ""}: ${duration(end - start)} from ${clock(start)}`;
    const node = el("i", { class: `span ${kind}`, title, ...(job && { "data-job": job }) });
    const percent = (at) => (100 * (Math.max(at, since) - since)) / (until - since || 1);
    node.style.left = `${percent(start)}%`;
    node.style.width = `${percent(end) - percent(start)}%`;
    return node;
  }

  function row({ gpu, stretches, guests }) {
    const spans = [
      ...joined(stretches.map(([start, end, state]) => [start, end, KIND_OF[state]])),
      ...guests.map(([start, end, outcome, job]) => [start, end, outcome === "evicted" ? "evicted" : "guest", job]),
    ];
    return [
      el("span", { class: "name" }, nodes.size > 1 ? `${gpu.node} ${gpu.index}` : `GPU ${gpu.index}`),
      el("div", { class: "lane", role: "img", "aria-label": summary(spans) }, spans.map(span)),
      el("span", { class: "now quiet", title: gpu.reason }, gpu.reason),
    ];
  }

  const ticks = Array.from({ length: TICKS }, (_, at) =>
    el("span", {}, at === TICKS - 1 ? "now" : clock(since + ((until - since) * at) / (TICKS - 1), until - since < 1800)),
  );
  fill($("lanes"), lanes.flatMap(row), el("div", { class: "axis quiet" }, ticks));
}

function joined(spans) {
  const whole = [];
  for (const span of spans) {
    const last = whole.at(-1);
    if (last && last[2] === span[2] && last[1] === span[0]) last[1] = span[1];
    else whole.push(span);
  }
  return whole;
}

function summary(spans) {
  const seconds = {};
  for (const [start, end, kind] of spans) seconds[kind] = (seconds[kind] ?? 0) + end - start;
  return Object.entries(seconds).map(([kind, total]) => `${KINDS[kind]} ${duration(total)}`).join(", ") || "Nothing recorded";
}
