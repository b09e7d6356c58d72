// Whatever comes from the server or the user reaches the page through `append`, and so stays text.

const REFRESH_MS = 2000;
const RECENT_POINTS = 6;
const FEWEST_POINTS = 19; // in a chart, which starts with the first request
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`);
const rate = (value) => String(Number(value.toPrecision(2)));

function make(tag, attributes, ...children) {
  const drawn = ["svg", "path", "text"].includes(tag);
  const element = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const row = (...cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, ...[cell].flat())));

async function ask(route, { method = "GET", body, tenant = "default" } = {}) {
  const headers = { "content-type": "application/json", "x-tenant": tenant };
  if (sessionStorage.adminKey) headers.authorization = `Bearer ${sessionStorage.adminKey}`;
  const response = await fetch(route, { method, headers, body: JSON.stringify(body) });
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return { ...answer, servedBy: response.headers.get("x-replica") };
  const problem = answer.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(problem), { status: response.status });
}

// Each line is [label, class, its value at each point or null]. The figure shown is the latest.
function chart(id, points, format, lines, least) {
  const [width, height, left] = [320, 90, 44];
  const top = Math.max(least, ...lines.flatMap(([, , values]) => values));
  const x = (n) => left + (n * (width - left - 2)) / (points.length - 1);
  const y = (value) => 6 + (1 - value / top) * (height - 6);
  const grid = [0, top / 2, top].flatMap((value) => [
    make("path", { class: "grid", d: `M${left} ${y(value)}H${width}` }),
    make("text", { x: left - 4, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  const step = (values) => (value, n) =>
    value === null ? "" : `${(values[n - 1] ?? null) === null ? "M" : "L"}${x(n)} ${y(value)}h0`;
  const paths = lines.map(([, kind, values]) => make("path", { class: kind, d: values.map(step(values)).join("") }));
  const figures = lines.map(([label, kind, values]) => {
    const latest = values.slice(-RECENT_POINTS).findLast((value) => value !== null);
    return make("span", { class: `figure ${kind}` }, make("b", {}, latest === undefined ? "–" : format(latest)), ` ${label}`);
  });
  const axis = [
    make("text", { x: left, y: height + 14 }, `${Math.round((points.at(-1).time - points[0].time) / 60)} min ago`),
    make("text", { x: width, y: height + 14, "text-anchor": "end" }, "now"),
  ];
  $(id).replaceChildren(...figures, make("svg", { viewBox: `0 0 ${width} ${height + 18}` }, ...grid, ...axis, ...paths));
}

function showHistory(history) {
  const first = history.points.findIndex((point) => point.requests);
  const points = history.points.slice(Math.max(0, Math.min(first, history.points.length - FEWEST_POINTS)));
  const of = (field) => points.map((point) => point[field]);
  const each = (field) => of(field).slice(0, -1).map((count) => count / (points[1].time - points[0].time));
  const hits = points.map((p) => (p.prompt_tokens ? p.cached_tokens / p.prompt_tokens : null));
  chart("hits", points, percent, [["", "warm", hits]], 1);
  chart("latency", points, duration, [["median", "cool", of("first_token_p50")], ["p90", "warm", of("first_token_p90")]], 0.01);
  // The last point is still filling, and would make a rate dip.
  chart("traffic", points.slice(0, -1), rate, [["ended", "cool", each("requests")], ["refused or failed", "bad", each("errors")]], 1);
}

function blocks({ held, cached, total }) {
  const parts = [["cool", held], ["warm", cached]].map(([kind, count]) => {
    const part = make("span", { class: kind });
    part.style.width = `${(100 * count) / total}%`;
    return part;
  });
  const counts = [make("span", { class: "cool" }, `${held} held`), ", ", make("span", { class: "warm" }, `${cached} cached`)];
  return [make("span", { class: "bar" }, ...parts), ...counts, ` of ${total}`];
}

function showStatus({ model, gateways, redis, pools }) {
  $("summary").textContent = `${model} · gateways: ${gateways.length} · Redis: ${redis.connected ? "connected" : "away"}`;
  const rows = Object.entries(pools).flatMap(([name, pool]) => {
    const title = [make("b", {}, name), make("small", {}, ` ${pool.ready} of ${pool.target} ready`)];
    if (pool.reason) title.push(make("div", { class: "bad" }, pool.reason));
    if (!pool.replicas.length) return [row(title)];
    return pool.replicas.map((each, n) => {
      const tiers = Object.entries(each.tiers).map(([tier, { cached, total }]) => `${tier} ${cached} of ${total}`);
      return row(n ? "" : title, each.id, each.role, each.running, each.waiting, blocks(each.blocks), tiers.join(", ") || "none");
    });
  });
  $("pools").replaceChildren(...rows);
}

// Runs `work` when the form is sent, and shows what it returns, or its error, in `output`.
function onSubmit(form, output, work) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    output.replaceChildren("…");
    output.replaceChildren(...(await work().catch((error) => [make("p", { class: "bad" }, error.message)])));
  };
}

function scaleControl(name, replicas) {
  const shown = typeof replicas === "number" ? { value: replicas } : { placeholder: `${replicas.min}–${replicas.max}` };
  const input = make("input", { type: "number", min: 0, required: "", "aria-label": `Replicas of ${name}`, ...shown });
  const form = make("form", {}, input, make("button", {}, "Scale"));
  onSubmit(form, $("scaled"), async () => {
    const pool = await ask(`admin/pools/${name}`, { method: "PATCH", body: { replicas: input.valueAsNumber } });
    document.activeElement.blur();
    return [`The target of ${name} is now ${pool.target}. ${pool.reason ?? ""}`];
  });
  return form;
}

function showTenants({ tenants }, usage) {
  const names = Object.keys(tenants).sort();
  if (names.join() !== [...$("tenant").options].map((option) => option.value).join()) {
    const chosen = $("tenant").value || "default";
    $("tenant").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  if ($("tenants").contains(document.activeElement)) return; // Someone is typing there.
  const rows = names.map((name) => {
    const { enabled, weight, replicas } = tenants[name];
    const { requests = 0, prompt_tokens, cached_tokens } = usage?.tenants[name] ?? {};
    const cached = prompt_tokens ? percent(cached_tokens / prompt_tokens) : "–";
    return row(name, weight, usage ? requests : "–", cached, enabled ? scaleControl(name, replicas) : "disabled");
  });
  $("tenants").replaceChildren(...rows);
}

function divergence({ token, cause, before, after, earlier }) {
  const why = { differs: "differs from an earlier one", evicted: "is no longer cached", no_checkpoint: "has no checkpoint yet", new: "is new" }[cause];
  const line = (label, rest) => make("pre", {}, make("small", {}, label), before, make("mark", {}, rest));
  return [make("p", {}, `From token ${token} the prompt ${why}:`), ...(earlier ? [line("was ", earlier)] : []), line("now ", after)];
}

onSubmit($("try"), $("answer"), async () => {
  const [prompt, tenant] = [$("prompt").value, $("tenant").value];
  const explained = await ask("v1/cache/explain", { method: "POST", tenant, body: { prompt } });
  const began = performance.now();
  const { usage, choices, servedBy } = await ask("v1/completions", { method: "POST", tenant, body: { prompt, temperature: 0 } });
  const cached = make("b", { class: "warm" }, `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}`);
  const took = duration((performance.now() - began) / 1000);
  return [
    make("p", {}, "Replica ", make("b", {}, servedBy), ` answered in ${took}, with `, cached, " tokens cached."),
    make("pre", { class: "cool" }, choices[0].text),
    ...(explained.divergence ? divergence(explained.divergence) : []),
  ];
});

async function refresh() {
  const optional = (route) => ask(route).catch(() => null); // These need Redis.
  try {
    const status = await ask("admin/status");
    const [tenants, usage, history] = await Promise.all([ask("admin/tenants"), optional("admin/usage"), optional("admin/history")]);
    showStatus(status);
    showTenants(tenants, usage);
    if (history) showHistory(history);
    $("trouble").textContent = status.redis.reason ?? "";
    [$("login").hidden, document.querySelector("main").hidden] = [true, false];
  } catch (error) {
    const locked = [401, 403].includes(error.status);
    if (locked || sessionStorage.adminKey) $("login").hidden = !locked && !document.querySelector("main").hidden;
    if (locked) document.querySelector("main").hidden = true;
    const refusal = sessionStorage.adminKey ? "That is not the admin key." : "";
    $("trouble").textContent = error.status === 401 ? refusal : `Not up to date: ${error.message}`;
    if (error.status === 401) return; // until a key is given
  }
  clearTimeout(refresh.timer);
  refresh.timer = setTimeout(refresh, REFRESH_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.adminKey = $("key").value.trim();
  refresh();
};
refresh();
