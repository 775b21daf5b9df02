// The list of jobs, and the dialog that follows one.

import { $, badge, el, fill, jobLink, setText, table } from "./dom.js";
import { clock, duration, now, plural, ranFor, size } from "./format.js";
import { follow, request } from "./gateway.js";

const LOG_CHARACTERS = 200000;
// Colours and moves of the cursor.
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

let listed = null;
let traceUrl = null;
let shown = null;
let stop = null;
let unwritten = [];
let returned = false;

export function setTraceUrl(url) {
  traceUrl = url;
}

export function showJobs(jobs = listed) {
  if (!(listed = jobs)) return;
  const wanted = $("search").value.trim().toLowerCase();
  const rows = listed.rows
    .filter((job) => `${job.id} ${job.title} ${job.user}`.toLowerCase().includes(wanted))
    .map((job) => [
      [job.id, job.tasks && el("span", { class: "tag" }, plural(job.tasks, "task"))],
      jobLink(job.id, job.title || "(no command)"),
      job.user,
      [badge(job.state), job.unsaved && el("span", { class: "unsaved bad small" }, "files not saved")],
      job.tasks ? null : job.tries,
      ranFor(job),
      job.reason,
    ]);
  const headings = ["ID", ["Name", "title"], ["User", "minor"], "State", ["Tries", "number minor"], ["Time", "number minor"], ["Reason", "wraps minor"]];
  const filtered = wanted || $("state").value || $("mine").checked;
  fill($("jobs"), table(headings, rows, filtered ? "No job matches." : "No jobs yet. Try: sublet run -- nvidia-smi"));
  $("more-jobs").hidden = !listed.more;
}

function lastSnapshot({ snapshot, keep, tasks, state }) {
  if (!snapshot) return keep.length && !tasks && ["queued", "running"].includes(state) ? "none yet" : null;
  const age = duration(Math.max(now() - snapshot.saved_at, 1));
  return `${plural(snapshot.file_count, "file")}, ${size(snapshot.size_bytes)}, saved ${age} ago`;
}

function showJob(job) {
  shown = job;
  setText("job-title", `Job ${job.id}`);
  const facts = {
    Name: job.title === job.command ? null : job.title,
    State: [badge(job.state), " ", job.reason],
    User: job.user,
    Command: el("code", {}, job.command),
    Keeps: job.keep.join(", ") || null,
    Snapshot: lastSnapshot(job),
    "Files not saved": job.unsaved && el("strong", { class: "bad", role: "alert" }, job.unsaved),
    [job.snapshot ? "Files stay until" : "Files removed"]: job.kept_until && clock(job.kept_until),
    Submitted: clock(job.submitted_at),
    "Exit code": job.exit_code,
    Trace: el("code", {}, job.trace_id),
  };
  const given = Object.entries(facts).filter(([, value]) => value !== null);
  fill($("facts"), given.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
  const attempts = job.attempts.map((it) => [
    it.number,
    badge(it.status),
    ranFor(it),
    it.place,
    it.detail + (it.handback_seconds === null ? "" : `; handed back in ${duration(it.handback_seconds)}`),
  ]);
  fill($("attempts"), table(["Try", "Status", ["Time", "number"], "Where", ["End", "wraps"]], attempts));
  $("cancel").hidden = !["queued", "running"].includes(job.state);
  $("tasks").hidden = !job.tasks;
  $("trace").hidden = !traceUrl;
  if (traceUrl) $("trace").href = traceUrl.replace("{trace_id}", job.trace_id);
}

// Output can come far faster than it can be laid out, so it is written in batches, and only its end is kept.
function append(chunk) {
  if (unwritten.push(chunk) === 1) setTimeout(write, 50);
}

// As on a terminal, text after a carriage return replaces its line, so a progress bar stays one line.
function addText(log, stream, text) {
  for (const [part] of text.replace(ESCAPES, "").matchAll(/\r|[^\r]*\n|[^\r]+/g)) {
    if (returned && !"\r\n".includes(part[0])) {
      while (log.lastChild && !log.lastChild.textContent.endsWith("\n")) log.lastChild.remove();
    }
    if (!(returned = part === "\r")) log.append(el("span", { class: stream }, part));
  }
}

function write() {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  for (const [stream, text] of unwritten.splice(0)) addText(log, stream, text);
  for (let size = log.textContent.length; size > LOG_CHARACTERS && log.childNodes.length > 1; log.firstChild.remove()) {
    size -= log.firstChild.textContent.length;
    log.className = "cut";
  }
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function clearLog() {
  unwritten = [];
  returned = false;
  $("log").className = "";
  fill($("log"));
  setText("job-problem", "");
}

function open(id) {
  stop?.();
  shown = null;
  clearLog();
  for (const part of ["facts", "attempts"]) fill($(part));
  for (const part of ["cancel", "tasks", "trace"]) $(part).hidden = true;
  setText("job-title", `Job ${id}`);
  setText("cancel", "Cancel job");
  $("job").showModal();
  stop = follow("job", { id }, { open: clearLog, job: showJob, log: append, lost: (why) => setText("job-problem", `Not live: ${why}`) });
}

async function cancel() {
  if ($("cancel").textContent === "Cancel job") return setText("cancel", "Yes, cancel it");
  setText("cancel", "Cancel job");
  try {
    await request("cancel", { id: shown.id }, { method: "POST" });
  } catch (error) {
    setText("job-problem", `The job may not have been cancelled: ${error.message}`);
  }
}

export function start(listTasks) {
  $("search").oninput = () => showJobs();
  $("board").addEventListener("click", ({ target }) => target.dataset.job && open(target.dataset.job));
  $("cancel").onclick = cancel;
  $("close").onclick = () => $("job").close();
  $("job").onclose = () => $("job").open || stop();
  $("tasks").onclick = () => {
    $("job").close();
    listTasks(shown.id);
  };
  setInterval(() => {
    showJobs();
    if ($("job").open && shown) showJob(shown);
  }, 1000);
}
