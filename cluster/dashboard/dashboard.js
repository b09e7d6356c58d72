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

// Each choice is [label, value]. An unchanged list is left alone, since it may be open.
function offer(id, choices, first) {
  if (JSON.stringify(choices) === JSON.stringify([...$(id).options].map((each) => [each.label, each.value]))) return;
  const chosen = $(id).value || first;
  $(id).replaceChildren(...choices.map(([label, value]) => new Option(label, value, false, value === chosen)));
}

// A pool's name is its owner's, after `KEY/` unless it is of the default model.
const keyOf = (pool) => pool.slice(0, Math.max(0, pool.lastIndexOf("/")));
const ownerOf = (pool) => pool.slice(pool.lastIndexOf("/") + 1);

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
  const models = new Map([["", model], ...Object.entries(pools).map(([name, pool]) => [keyOf(name), pool.model])]);
  const what = models.size > 1 ? `${models.size} models` : model;
  $("summary").textContent = `${what} · gateways: ${gateways.length} · Redis: ${redis.connected ? "connected" : "away"}`;
  offer("shown", [["All models", ""], ...[...models.values()].map((name) => [name, name])]);
  offer("owned", [...models].map(([key, name]) => [name, key]));
  $("shown").hidden = $("owned").hidden = models.size === 1;
  if ($("pools").contains(document.activeElement)) return; // Someone is typing there.
  const shown = Object.entries(pools).filter(([, pool]) => ["", pool.model].includes($("shown").value));
  const rows = shown.flatMap(([name, pool]) => {
    const title = [make("b", {}, name), make("small", {}, ` ${pool.ready} of ${pool.target} ready`)];
    if (pool.reason) title.push(make("div", { class: "bad" }, pool.reason));
    const head = [title, pool.model, scaleControl(name, pool.target, "Target", $("resized"))];
    if (!pool.replicas.length) return [row(...head)];
    return pool.replicas.map((each, n) => {
      const tiers = Object.entries(each.tiers).map(([tier, { cached, total }]) => `${tier} ${cached} of ${total}`);
      const state = [each.role, each.running, each.waiting, blocks(each.blocks), tiers.join(", ") || "none"];
      return row(...(n ? ["", "", ""] : head), each.id, ...state);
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

function scaleControl(pool, replicas, label, output) {
  const shown = typeof replicas === "number" ? { value: replicas } : { placeholder: `${replicas.min ?? 0}–${replicas.max}` };
  const input = make("input", { type: "number", min: 0, required: "", "aria-label": `${label} of ${pool}`, ...shown });
  const form = make("form", {}, input, make("button", {}, "Scale"));
  onSubmit(form, output, async () => {
    document.activeElement.blur();
    const body = { replicas: input.valueAsNumber, model: keyOf(pool) || undefined };
    const { target, reason } = await ask(`admin/pools/${ownerOf(pool)}`, { method: "PATCH", body });
    return [`The target of ${pool} is now ${target}. ${reason ?? ""}`];
  });
  return form;
}

function showTenants({ tenants }, usage) {
  const [names, key] = [Object.keys(tenants).sort(), $("owned").value];
  offer("tenant", names.map((name) => [name, name]), "default");
  if ($("tenants").contains(document.activeElement)) return; // Someone is typing there.
  const rows = names.map((name) => {
    const { enabled, weight, replicas, models } = tenants[name];
    const { requests = 0, prompt_tokens, cached_tokens } = usage?.tenants[name] ?? {};
    const cached = prompt_tokens ? percent(cached_tokens / prompt_tokens) : "–";
    const [pool, own] = key ? [`${key}/${name}`, models?.[key]?.replicas ?? 0] : [name, replicas];
    const control = enabled ? scaleControl(pool, own, "Replicas", $("scaled")) : "disabled";
    return row(name, weight, usage ? requests : "–", cached, control);
  });
  $("tenants").replaceChildren(...rows);
}

function divergence({ token, cause, before, after, earlier }) {
  const why = { differs: "differs from an earlier one", evicted: "is no longer cached", no_checkpoint: "has no checkpoint yet", new: "is new" }[cause];
  const line = (label, rest) => make("pre", {}, make("small", {}, label), before, make("mark", {}, rest));
  return [make("p", {}, `From token ${token} the prompt ${why}:`), ...(earlier ? [line("was ", earlier)] : []), line("now ", after)];
}

// What the prompt box does with a model of each task.
const TASKS = {
  async generate(post, prompt) {
    const explained = await post("cache/explain", { prompt });
    const { usage, choices, servedBy, took } = await post("completions", { prompt, temperature: 0 });
    const cached = make("b", { class: "warm" }, `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}`);
    return [
      make("p", {}, "Replica ", make("b", {}, servedBy), ` answered in ${took}, with `, cached, " tokens cached."),
      make("pre", { class: "cool" }, choices[0].text),
      ...(explained.divergence ? divergence(explained.divergence) : []),
    ];
  },
  async embed(post, input) {
    const { data: [{ embedding }], usage, took } = await post("embeddings", { input });
    return [
      make("p", {}, `${usage.prompt_tokens} tokens gave ${embedding.length} dimensions in ${took}.`),
      make("pre", { class: "cool" }, `${embedding.slice(0, 8).map((value) => value.toFixed(4)).join(", ")}, …`),
    ];
  },
  async rerank(post, text) {
    const [query, ...documents] = text.split("\n").filter((line) => line.trim());
    if (!documents.length) throw new Error("Put the query on the first line, and a document on each of the next.");
    const { results, took } = await post("rerank", { query, documents });
    const line = (each) => make("pre", {}, make("b", { class: "cool" }, each.relevance_score.toFixed(4)), ` ${documents[each.index]}`);
    return [make("p", {}, `Ranked in ${took}.`), ...results.map(line)];
  },
};

onSubmit($("try"), $("answer"), async () => {
  const [tenant, model] = [$("tenant").value, $("model").value];
  async function post(route, fields) {
    const began = performance.now();
    const answer = await ask(`v1/${route}`, { method: "POST", tenant, body: { model, ...fields } });
    return { ...answer, took: duration((performance.now() - began) / 1000) };
  }
  const task = async () => (await ask("v1/models", { tenant })).data.find(({ id }) => id === model)?.task;
  // A model's task is unknown until it has run, and a request for the wrong one starts it too.
  const known = await task();
  return TASKS[known ?? "generate"](post, $("prompt").value).catch(async (error) => {
    const found = known ?? (await task()) ?? "generate";
    if (known || found === "generate") throw error;
    return TASKS[found](post, $("prompt").value);
  });
});

async function showModels() {
  const tenant = $("tenant").value;
  const listed = await ask("v1/models", { tenant }).catch(() => null); // It may be disabled.
  if (listed && tenant === $("tenant").value) offer("model", listed.data.map(({ id }) => [id, id]));
}

async function refresh() {
  const optional = (route) => ask(route).catch(() => null); // These need Redis.
  try {
    const status = await ask("admin/status");
    const recent = optional(`admin/history?${new URLSearchParams({ model: $("shown").value })}`);
    const [tenants, usage, history] = await Promise.all([ask("admin/tenants"), optional("admin/usage"), recent]);
    showStatus(status);
    showTenants(tenants, usage);
    await showModels();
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
$("shown").onchange = $("owned").onchange = refresh;
$("tenant").onchange = showModels;
refresh();
