// The field that sets a pool's `replicas`: a number, an autoscaling range, or null for auto.

import { ask } from "./api.js";
import { make, submit } from "./dom.js";

// A pool's name is its owner's, after `KEY/` unless it is of the default model.
export const keyOf = (pool) => pool.slice(0, Math.max(0, pool.lastIndexOf("/")));
export const ownerOf = (pool) => pool.slice(pool.lastIndexOf("/") + 1);

const isRange = (replicas) => replicas?.max !== undefined;
const spell = (replicas) => (isRange(replicas) ? `${replicas.min}-${replicas.max}` : String(replicas ?? "auto"));

// The `value` attribute shows only until someone types, so a refresh never takes what was typed.
export function scaleControl(pool, replicas, label) {
  const input = make("input", { value: spell(replicas), "aria-label": `${label} of ${pool}`, title: "A number, or a range like 1-4" });
  const data = { "data-key": pool, "data-replicas": JSON.stringify(replicas), autocomplete: "off" };
  return make("form", data, input, make("button", {}, "Scale"), make("small", {}, `now ${spell(replicas)}`));
}

// What was typed but not sent must not pass for the setting.
export function markEdits(table) {
  for (const input of table.querySelectorAll("input")) input.classList.toggle("edited", input.value !== input.defaultValue);
}

function parse(text, old) {
  if (text.trim() === "auto") return "auto";
  const [, min, max] = text.match(/^\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?$/) ?? [];
  if (!min) throw new Error("Give a number of replicas, or a range like 1-4.");
  return max ? { ...(isRange(old) && old), min: Number(min), max: Number(max) } : Number(min);
}

async function scale(form) {
  const [input, pool, old] = [form.elements[0], form.dataset.key, JSON.parse(form.dataset.replicas)];
  const [typed, replicas] = [input.value, parse(input.value, old)];
  const body = { replicas, model: keyOf(pool) || undefined };
  const { target, reason } = await ask(`admin/pools/${ownerOf(pool)}`, { method: "PATCH", body });
  [input.defaultValue, form.dataset.replicas] = [spell(replicas), JSON.stringify(replicas)];
  if (input.value === typed) form.reset();
  const said = [`The target of ${pool} is now ${target}.`];
  if (isRange(replicas)) said.push(`It autoscales in the range ${spell(replicas)}.`);
  else if (isRange(old)) said.push(`It no longer autoscales: its range was ${spell(old)}.`);
  return [[...said, reason ?? ""].join(" ")];
}

export function handleScaling(table, output, refresh) {
  table.oninput = () => markEdits(table);
  table.onkeydown = ({ key, target }) => {
    if (key === "Escape") target.form?.reset();
    markEdits(table);
  };
  table.onsubmit = (event) => {
    event.preventDefault();
    submit(event.target, output, () => scale(event.target).finally(refresh));
  };
}
