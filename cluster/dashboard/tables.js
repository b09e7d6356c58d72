// A figure whose route hasn't answered is a dash, never a zero.

import { $, count, duration, figure, hitRate, make, patch, percent } from "./dom.js";
import { keyOf, markEdits, ownerOf, scaleControl } from "./scaling.js";

const cell = (content) => (content.nodeName === "TD" ? content : make("td", {}, ...[content].flat()));
const row = (key, ...cells) => make("tr", { "data-key": key }, ...cells.map(cell));
const named = (text) => make("span", { class: "name", title: text }, text);
const warning = (text) => make("div", { class: "bad" }, text ?? "");
const sorted = (object) => Object.entries(object ?? {}).sort(([a], [b]) => a.localeCompare(b));
const sum = (list, field) => list.reduce((total, each) => total + each[field], 0);
const money = (value) =>
  value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const ownReplicas = (tenant, key) => (key ? (tenant.models[key]?.replicas ?? 0) : tenant.replicas);

function fill(id, rows) {
  patch($(id), ...rows);
  markEdits($(id));
}

function blocks({ held, cached, total }) {
  const part = (kind, from, length) => make("path", { class: kind, d: `M${from} 0h${length}v1H${from}z` });
  const box = { class: "bar", viewBox: `0 0 ${total} 1`, preserveAspectRatio: "none" };
  const counts = [make("span", { class: "cool" }, `${held} held`), ", ", make("span", { class: "warm" }, `${cached} cached`)];
  return [make("svg", box, part("cool", 0, held), part("warm", held, cached)), ...counts, ` of ${total}`];
}

function readiness({ model, ready, target, reason, prefill, replicas }) {
  const silent = ready + prefill.ready - replicas.length;
  return make(
    "td",
    { colspan: 5, class: "wraps" },
    `${model} · ${ready} of ${target} ready`,
    prefill.target || prefill.ready ? ` · prefill: ${prefill.ready} of ${prefill.target} ready` : "",
    warning(reason),
    warning(prefill.reason && `Prefill: ${prefill.reason}`),
    warning(silent > 0 ? `${silent} of its replicas didn't answer.` : ""),
  );
}

export function showPools({ status, tenants, models }) {
  const shown = sorted(status?.pools).filter(([, pool]) => ["", pool.model].includes($("shown").value));
  const rows = shown.flatMap(([name, pool]) => {
    const tenant = tenants?.tenants[ownerOf(name)];
    const size = ownerOf(name) === "shared" ? models?.models[pool.model]?.replicas : tenant && ownReplicas(tenant, keyOf(name));
    const replicas = pool.replicas.toSorted((a, b) => a.id.localeCompare(b.id)).map((each) => {
      const tiers = Object.entries(each.tiers).map(([tier, { cached, total }]) => `${tier} ${cached} of ${total}`);
      const state = [each.role, each.running, each.waiting, blocks(each.blocks), tiers.join(", ") || "none"];
      return row(`${name} ${each.id}`, make("code", {}, each.id), ...state, "");
    });
    const control = size === undefined ? "–" : scaleControl(name, size, "Size");
    return [row(name, make("b", {}, named(name)), readiness(pool), control), ...replicas];
  });
  fill("pools", rows);
}

export function showModels({ models, status, usage }) {
  const groups = Object.values(usage?.tenants ?? {}).flatMap((tenant) => tenant.groups ?? []);
  const rows = sorted(models?.models).map(([name, { task, error }]) => {
    const pools = Object.values(status?.pools ?? {}).filter((pool) => pool.model === name);
    const used = groups.filter((group) => group.model === name);
    const ready = status ? `${sum(pools, "ready")} of ${sum(pools, "target")}` : "–";
    const spent = usage ? [count(sum(used, "requests")), money(sum(used, "cost"))] : ["–", "–"];
    return row(name, [named(name), warning(error)], task ?? "–", ready, ...spent);
  });
  fill("models", rows);
}

export function showTenants({ tenants, usage, latency }) {
  const key = $("owned").value;
  const rows = sorted(tenants?.tenants).map(([name, tenant]) => {
    const [used, lately] = [usage?.tenants[name], latency?.tenants[name]];
    const times = (of) => [50, 90].map((share) => figure(lately?.[`${of}_p${share}`], duration)).join(" / ");
    const budget = tenant.budget_per_month === "unlimited" ? "" : ` of ${money(tenant.budget_per_month)}`;
    const [requests, cost] = usage ? [count(used?.requests ?? 0), money(used?.cost ?? 0) + budget] : ["–", "–"];
    const refused = latency ? count((lately?.errors ?? 0) + (lately?.invalid ?? 0)) : "–";
    const control = tenant.enabled ? scaleControl(key ? `${key}/${name}` : name, ownReplicas(tenant, key), "Replicas") : "disabled";
    const month = [requests, figure(hitRate(used), percent), cost];
    return row(name, named(name), tenant.weight, ...month, times("first_token"), times("request"), refused, control);
  });
  fill("tenants", rows);
}
