// Numbers and times as people read them.

let skew = 0;

// Times are the cluster's, so a browser with a wrong clock still shows right durations.
export function setClock(seconds) {
  skew = seconds - Date.now() / 1000;
}

export const now = () => Date.now() / 1000 + skew;

export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function hours(value) {
  const places = value >= 100 || !value ? 0 : value >= 10 ? 1 : value >= 0.1 ? 2 : 3;
  return value.toLocaleString(undefined, { minimumFractionDigits: places, maximumFractionDigits: places });
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${(Math.max(seconds, 0) * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  for (const [large, size, small, step] of [["d", 86400, "h", 3600], ["h", 3600, "min", 60], ["min", 60, "s", 1]]) {
    const rest = Math.floor((whole % size) / step);
    if (whole >= size) return `${Math.floor(whole / size)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
  }
  return `${whole} s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function clock(seconds, precise = true) {
  const day = Math.abs(now() - seconds) > 20 * 3600 && { month: "short", day: "numeric" };
  const time = { hour: "2-digit", minute: "2-digit", second: precise && !day ? "2-digit" : undefined, hourCycle: "h23" };
  return new Date(seconds * 1000).toLocaleString(undefined, { ...day, ...time });
}

export const ranFor = (it) => (it.started_at ? duration((it.ended_at ?? now()) - it.started_at) : null);
