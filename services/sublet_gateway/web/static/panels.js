// The panels that only show: hours, hand-backs, health and violations.

import { $, badge, el, fill, jobLink, setText, table } from "./dom.js";
import { clock, duration, hours, plural } from "./format.js";

const took = (seconds) => (seconds === null ? "not confirmed" : duration(seconds));

const share = (part, whole, of) => (whole ? `${Math.round((100 * part) / whole)}% of ${of}` : `nothing was ${of}`);

export function showHours(report) {
  const { total, handback_times: times } = report;
  const count = times.reduce((sum, it) => sum + it.count, 0);
  const unconfirmed = times.reduce((sum, it) => sum + it.unconfirmed, 0);
  const slowest = count > unconfirmed ? duration(Math.max(...times.map((it) => it.slowest_seconds))) : "–";
  const figures = [
    ["Idle", hours(total.idle_gpu_hours), `${hours(total.harvestable_gpu_hours)} harvestable`],
    [report.user ? "Lent to you" : "Lent", hours(total.lent_gpu_hours), share(total.lent_gpu_hours, total.idle_gpu_hours, "idle")],
    ["Useful", hours(total.useful_gpu_hours), "succeeded, or saved before an eviction"],
    ["Wasted", hours(total.wasted_gpu_hours), share(total.wasted_gpu_hours, total.lent_gpu_hours, "lent")],
    ["Slowest hand-back", slowest, count ? `of ${plural(count, "hand-back")}${unconfirmed ? `, ${unconfirmed} not confirmed` : ""}` : "none was needed"],
  ];
  fill(
    $("figures"),
    figures.map(([name, value, remark]) =>
      el("div", { class: "card" }, el("dt", {}, name), el("dd", {}, value), el("dd", { class: "quiet small" }, remark)),
    ),
  );
  setText("notes", report.notes.join(" "));
  const users = report.users.map((it) => [it.name, ...[it.lent_gpu_hours, it.useful_gpu_hours, it.wasted_gpu_hours].map(hours)]);
  fill($("users"), table([["User", "title"], ["Lent", "number"], ["Useful", "number"], ["Wasted", "number"]], users, "Nothing was lent in this period."));
  const each = report.handbacks.map((it) => [clock(it.at), `${it.node} ${it.gpus}`, jobLink(it.job_id, it.job_id, `${it.job_id} ${it.attempt}`), it.signal, took(it.seconds)]);
  const medians = times.map((it) => `${it.signal} ${took(it.median_seconds)}`).join(", ");
  fill(
    $("handbacks"),
    count && el("p", { class: "quiet small" }, `Median, from the owner's signal until the memory was back: ${medians}.`),
    table(["When", ["GPUs", "title"], "Job", "Signal", ["Took", "number"]], each.reverse(), "No owner had to take a GPU back from a guest."),
  );
}

export function showHealth({ unwell_count: count, unwell, pulses, node }) {
  setText("unwell", count ? `${plural(count, "GPU")} with a fault` : "no GPU has a fault");
  const faults = unwell.map(([name, index, word, detail]) => [`${name} ${index}`, badge(word), detail]);
  const past = pulses.map(([at, name, index, trigger, outcome, detail]) => [clock(at), `${name} ${index}`, badge(outcome), `${detail} (${trigger})`]);
  fill(
    $("health"),
    table(["GPU", "Now", ["Fault", "wraps"]], faults),
    table(["Pulsed", "GPU", "Result", ["Detail", "wraps"]], past, `No pulse ran${node ? ` on ${node}` : ""} in this period.`),
  );
}

export function showViolations({ rows, problem }) {
  const cells = rows.map((it) => [
    clock(it.start_s),
    it.host ? `${it.user} on ${it.host}` : it.user,
    badge(it.state),
    `${it.policy}: ${it.reason}${it.state === "active" ? `; until ${clock(it.start_s + it.duration_s)}` : ""}`,
  ]);
  const otherwise = problem ? `${problem[0].toUpperCase()}${problem.slice(1)}` : "No violations.";
  fill($("violations"), table(["Since", "User", "State", ["Reason", "wraps"]], cells, otherwise));
}
