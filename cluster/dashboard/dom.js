// Whatever comes from the server or the user reaches the page as a text node or an attribute.

const NOTICE_MS = 15000;

export const $ = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const duration = (s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`);
export const count = (value) => value.toLocaleString("en");
export const figure = (value, format) => ((value ?? null) === null ? "–" : format(value));
export const hitRate = (counts) => (counts?.prompt_tokens ? counts.cached_tokens / counts.prompt_tokens : null);

export function make(tag, attributes, ...children) {
  const drawn = ["svg", "path", "text"].includes(tag);
  const element = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Like `replaceChildren`, but changes only what differs, so that focus, typing and a selection stay.
// A node is matched by its `data-key`, or else by its place.
export function patch(parent, ...children) {
  const byKey = (nodes) => new Map([...nodes].map((node, n) => [`${node.nodeName} ${node.dataset?.key ?? n}`, node]));
  const [old, wanted] = [byKey(parent.childNodes), byKey(children.map((child) => (child.nodeName ? child : new Text(child))))];
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = old.get(key) ?? fresh;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (!node.isEqualNode(fresh)) update(node, fresh);
  }
}

function update(node, fresh) {
  if (node instanceof Text) return node.replaceData(0, node.length, fresh.data);
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patch(node, ...fresh.childNodes);
}

// Each choice is [label, value]. The chosen one stays chosen while it is offered.
export function offer(select, choices) {
  patch(select, ...choices.map(([label, value]) => make("option", { value, "data-key": value }, label)));
}

const [running, fading] = [new WeakSet(), new WeakMap()];

// Runs `work` unless this form's last is still running, and shows its result in `output`.
// An error clears after a while, and so does a result unless it `stays`.
export async function submit(form, output, work, { stays = false } = {}) {
  if (running.has(form)) return;
  running.add(form);
  function show(nodes, lasting) {
    clearTimeout(fading.get(output));
    output.replaceChildren(...nodes);
    if (!lasting) fading.set(output, setTimeout(() => output.replaceChildren(), NOTICE_MS));
  }
  show(["…"], true);
  try {
    show(await work(), stays);
  } catch (error) {
    show([make("span", { class: "bad" }, error.message)], false);
  }
  running.delete(form);
}
