// The box that tries a prompt.

import { ask, Feed } from "./api.js";
import { $, duration, make, offer, patch, submit } from "./dom.js";

const CAUSES = {
  differs: "differs from an earlier one",
  evicted: "is no longer cached",
  no_checkpoint: "has no checkpoint yet",
  new: "is new",
};

function divergence({ token, cause, before, after, earlier }) {
  if (cause === "cache_off") return [make("p", {}, "This tenant caches nothing: it has cache: false or max_cache_share: 0.")];
  const line = (label, rest) => make("pre", {}, make("small", {}, label), before, make("mark", {}, rest));
  return [make("p", {}, `From token ${token} the prompt ${CAUSES[cause]}:`), ...(earlier ? [line("was ", earlier)] : []), line("now ", after)];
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

async function send() {
  const [tenant, model, text] = [$("tenant").value, $("model").value, $("prompt").value];
  async function post(route, fields) {
    const began = performance.now();
    const answer = await ask(`v1/${route}`, { method: "POST", tenant, body: { model, ...fields } });
    return { ...answer, took: duration((performance.now() - began) / 1000) };
  }
  const task = async () => (await ask("v1/models", { tenant })).data.find(({ id }) => id === model)?.task;
  // A model's task is unknown until it has run, and a request for the wrong one starts it too.
  const known = await task();
  return TASKS[known ?? "generate"](post, text).catch(async (error) => {
    const found = known ?? (await task()) ?? "generate";
    if (known || found === "generate") throw error;
    return TASKS[found](post, text);
  });
}

// A choice that has gone stays chosen, so that a prompt never goes to another unasked. Says if it has.
function offerKeeping(select, names) {
  const gone = select.value && !names.includes(select.value) ? select.value : null;
  const kept = gone ? [...names, gone] : names;
  offer(select, kept.toSorted().map((name) => [name === gone ? `${name} (gone)` : name, name]));
  return gone;
}

// The models and adapters that the chosen tenant may use.
export const allowed = new Feed(() => ["v1/models", { tenant: $("tenant").value }]);
let wanted; // the model that was chosen for the last tenant

export function showChoices({ tenants }) {
  if (!tenants) return;
  const tenant = offerKeeping($("tenant"), Object.keys(tenants.tenants));
  allowed.follow();
  const [names, first] = [allowed.value?.data.map(({ id }) => id), !$("model").value];
  if (!names) patch($("model"));
  const model = names && offerKeeping($("model"), names);
  if (names && first) $("model").value = names.includes(wanted) ? wanted : names[0];
  let notice = allowed.error?.message;
  if (model) notice = `The model ${model} is no longer offered. Choose another.`;
  if (tenant) notice = `The tenant ${tenant} has been deleted. Choose another.`;
  patch($("gone"), notice ?? "");
  $("send").disabled = Boolean(tenant || model || !$("model").value);
}

$("tenant").addEventListener("change", () => (wanted = $("model").value));
$("try").addEventListener("change", ({ target }) => target !== $("prompt") && patch($("answer")));
$("try").onsubmit = (event) => {
  event.preventDefault();
  submit($("try"), $("answer"), send, { stays: true });
};
