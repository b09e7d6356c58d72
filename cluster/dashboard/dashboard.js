// Signs in, keeps the feeds going, and marks what is old.

import { Feed } from "./dashboard/api.js";
import { showCharts } from "./dashboard/charts.js";
import { $, offer, patch } from "./dashboard/dom.js";
import { allowed, showChoices } from "./dashboard/prompt.js";
import { handleScaling } from "./dashboard/scaling.js";
import { showModels, showPools, showTenants } from "./dashboard/tables.js";

const WRONG_KEY = "That is not the admin key.";
const main = document.querySelector("main");
const feeds = {
  status: new Feed(() => ["admin/status"]),
  tenants: new Feed(() => ["admin/tenants"]),
  models: new Feed(() => ["admin/models"]),
  usage: new Feed(() => [`admin/usage?by=model&start=${new Date().toISOString().slice(0, 8)}01`]),
  latency: new Feed(() => ["admin/latency"]),
  history: new Feed(() => [`admin/history?${new URLSearchParams({ model: $("shown").value, tenant: $("whose").value })}`]),
};
// A Redis that refuses writes still answers, with counts that have stopped.
for (const feed of [feeds.usage, feeds.latency, feeds.history]) {
  feed.obstacle = () => {
    const redis = feeds.status.value?.redis;
    return redis && !redis.writable && (redis.connected ? redis.reason : `Redis is away (${redis.reason})`);
  };
}

function showHeader({ status, tenants, models }) {
  if (status) {
    const { version, gateways, redis } = status;
    const state = redis.connected ? (redis.writable ? "connected" : "refuses writes") : "away";
    patch($("summary"), `${version} · gateways: ${gateways.length} · Redis: ${state}`);
  }
  if (tenants) offer($("whose"), [["All tenants", ""], ...Object.keys(tenants.tenants).sort().map((name) => [name, name])]);
  if (models) {
    const listed = Object.values(models.models).sort((a, b) => b.default - a.default || a.name.localeCompare(b.name));
    offer($("shown"), [["All models", ""], ...listed.map(({ name }) => [name, name])]);
    offer($("owned"), listed.map((model) => [model.name, model.default ? "" : model.name]));
    $("shown").hidden = $("owned").hidden = listed.length === 1;
  }
}

const spell = (ms) => (ms < 60000 ? `${Math.floor(ms / 1000)} s` : `${Math.floor(ms / 60000)} min`);

function ageOf(old) {
  const answered = old.filter((feed) => feed.value);
  if (answered.length) return `${spell(Math.max(...answered.map((feed) => feed.age)))} old`;
  return old.length ? "figures missing" : "";
}

function markOld() {
  if (!$("login").hidden) return;
  const oldOf = (names) => names.map((name) => feeds[name]).filter((feed) => feed.problem);
  for (const part of document.querySelectorAll("[data-feeds]")) {
    const old = oldOf(part.dataset.feeds.split(" "));
    part.classList.toggle("old", old.length > 0);
    for (const label of part.querySelectorAll(".age")) patch(label, ageOf(old));
  }
  const old = oldOf(Object.keys(feeds));
  patch($("trouble"), old.length ? `Not up to date: ${old[0].problem}` : (feeds.status.value?.redis.reason ?? ""));
  patch($("age"), main.hidden ? "" : ageOf(old));
}

function draw() {
  const refusal = Object.values(feeds).find((feed) => [401, 403].includes(feed.error?.status))?.error;
  if (refusal) return signOut(sessionStorage.adminKey ? WRONG_KEY : refusal.status === 403 ? refusal.message : "");
  if (!$("login").hidden) return;
  const values = Object.fromEntries(Object.entries(feeds).map(([name, feed]) => [name, feed.value]));
  for (const show of [showHeader, showCharts, showPools, showModels, showTenants, showChoices]) show(values);
  main.hidden = $("filters").hidden = !Object.values(values).some(Boolean);
  feeds.history.follow();
  markOld();
}

let due; // Answers that come together are drawn together.
function drawSoon() {
  due ??= setTimeout(() => {
    due = undefined;
    draw();
  }, 30);
}

const refresh = () => $("login").hidden && Object.values(feeds).forEach((feed) => feed.poll());

function signOut(why) {
  for (const feed of [...Object.values(feeds), allowed]) feed.stop();
  delete sessionStorage.adminKey;
  [main.hidden, $("filters").hidden, $("login").hidden] = [true, true, false];
  patch($("summary"));
  patch($("age"));
  patch($("trouble"), why);
  $("key").select();
  $("key").focus();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return signOut(`${WRONG_KEY} A key has only ASCII characters.`);
  sessionStorage.adminKey = key;
  $("login").hidden = true;
  refresh();
};
document.onchange = ({ target }) => {
  if (!target.matches("select")) return;
  feeds.history.follow();
  draw();
};
// The first click's request may be over before the second click.
document.onclick = (event) => {
  if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
};
document.onvisibilitychange = markOld; // A hidden tab's timers are slowed.
for (const feed of [...Object.values(feeds), allowed]) feed.onchange = drawSoon;
handleScaling($("pools"), $("resized"), refresh);
handleScaling($("tenants"), $("scaled"), refresh);
setInterval(markOld, 1000);
refresh();
