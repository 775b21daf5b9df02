// Talking to the gateway. Streams are read with fetch, since EventSource could carry the token only in its URL.

const SILENCE_MS = 10000;
const RETRY_MS = 1500;

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => (value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token")),
};

export async function request(path, query, options = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  const headers = { Authorization: `Bearer ${token.get()}` };
  const response = await fetch(`page/${path}?${new URLSearchParams(given)}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error ?? `the gateway answered ${response.status}`), { status: response.status });
}

// Calls `on[name]` for each event, and `on.lost` for each failure. It dials again until the event `end`, a refusal,
// or a call of the function that it returns.
export function follow(path, query, on) {
  let stopped = false;
  let line;

  async function listen() {
    line = new AbortController();
    const hangUp = () => line.abort();
    let silence = setTimeout(hangUp, SILENCE_MS);
    try {
      const response = await request(path, query, { signal: line.signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      on.open?.();
      for (let rest = "", part; !(part = await reader.read()).done; ) {
        clearTimeout(silence);
        silence = setTimeout(hangUp, SILENCE_MS);
        const events = (rest + part.value).split("\n\n");
        rest = events.pop();
        for (const event of events) {
          const [, name, data] = event.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
          if (name === "problem") throw Object.assign(new Error(JSON.parse(data)), { status: 503 });
          if (name === "end") stopped = true;
          if (name && !stopped) on[name](JSON.parse(data));
        }
      }
    } finally {
      clearTimeout(silence);
      hangUp();
    }
  }

  (async () => {
    while (!stopped) {
      const error = await listen().catch((thrown) => thrown);
      if (stopped) return;
      on.lost(error?.status ? error.message : "the gateway does not answer", error?.status);
      if (error?.status < 500) return;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  })();

  return () => {
    stopped = true;
    line.abort();
  };
}
