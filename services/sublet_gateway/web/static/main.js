// Signing in, the controls, and the one stream that feeds every panel.

import { $, setText } from "./dom.js";
import { clock, now, setClock } from "./format.js";
import { follow, request, token } from "./gateway.js";
import * as jobs from "./jobs.js";
import * as map from "./map.js";
import { showHealth, showHours, showViolations } from "./panels.js";
import { showLanes } from "./timeline.js";

const view = { seconds: $("period").value };
let stop = null;
let lostAt = null;

function showConnection(problem) {
  lostAt = problem ? (lostAt ?? now()) : null;
  setText("connection", problem ? "Not connected" : "Live");
  setText("lost", problem ? `Connection lost at ${clock(lostAt)}: ${problem}. What you see is out of date. Trying again…` : "");
  $("lost").hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

// A reload leaves nothing on the page of what the last token could see.
function signIn(given, refusal = "") {
  token.set(given);
  sessionStorage.setItem("refusal", refusal);
  location.reload();
}

function connect(changes = {}) {
  stop?.();
  Object.assign(view, changes);
  setText("all-jobs", `Tasks of job ${view.array} ✕`);
  $("all-jobs").hidden = !view.array;
  // A browser has only six connections to a host, so a tab that is out of sight gives its own up.
  if (document.hidden) return;
  stop = follow("fleet", view, {
    hello({ caller, trace_url, now }) {
      setClock(now);
      jobs.setTraceUrl(trace_url);
      setText("who", caller.user + (caller.admin && caller.user !== "admin" ? " (admin)" : ""));
      $("mine-label").hidden = !caller.admin;
      $("board").hidden = false;
      showConnection(null);
    },
    layout: map.showLayout,
    states: map.showStates,
    jobs: jobs.showJobs,
    lanes(timeline) {
      showLanes(timeline);
      map.showDetails(timeline.lanes.map((lane) => lane.gpu));
    },
    hours: showHours,
    health: showHealth,
    violations: showViolations,
    lost: (why, status) => (status === 401 ? signIn(null, why) : showConnection(why)),
  });
}

async function download() {
  try {
    const response = await request("report.csv", { seconds: view.seconds });
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: "sublet-report.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    alert(`The report was not downloaded: ${error.message}`);
  }
}

function takeTokenFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) history.replaceState(null, "", location.pathname);
  return given;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = $("theme").value = theme;
  localStorage.setItem("theme", theme);
}

setTheme(localStorage.getItem("theme") ?? "");
$("theme").onchange = () => {
  setTheme($("theme").value);
  map.draw();
};
addEventListener("hashchange", () => {
  const given = takeTokenFromLink();
  if (given) signIn(given);
});
token.set(takeTokenFromLink() ?? token.get());

// Anything else cannot be sent in a header.
if (/^[ -~]+$/.test(token.get() ?? "")) {
  map.start((node) => connect({ node }));
  jobs.start((array) => connect({ array }));
  $("period").onchange = () => connect({ seconds: $("period").value });
  $("state").onchange = () => connect({ state: $("state").value });
  $("mine").onchange = () => connect({ mine: $("mine").checked });
  $("all-jobs").onclick = () => connect({ array: null });
  $("download").onclick = download;
  $("sign-out").onclick = () => signIn(null);
  $("sign-out").hidden = false;
  document.onvisibilitychange = () => connect();
  connect();
} else {
  setText("refusal", token.get() ? "that is not a token; get yours with: sublet web" : (sessionStorage.getItem("refusal") ?? ""));
  $("sign-in").hidden = false;
  $("sign-in").onsubmit = (event) => {
    event.preventDefault();
    signIn($("token").value.trim());
  };
  $("token").focus();
}
