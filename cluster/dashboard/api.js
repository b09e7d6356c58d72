const REFRESH_MS = 2000;
const OLD_MS = 6000;
const PATIENCE_MS = 20000; // after which a call is given up, and made again

export async function ask(route, { method = "GET", body, tenant, signal } = {}) {
  const headers = { "content-type": "application/json" };
  if (tenant) headers["x-tenant"] = tenant;
  if (sessionStorage.adminKey) headers.authorization = `Bearer ${sessionStorage.adminKey}`;
  const response = await fetch(route, { method, headers, signal, body: JSON.stringify(body), cache: "no-store" }).catch(() => {
    throw new Error("the server can't be reached");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return { ...answer, servedBy: response.headers.get("x-replica") };
  const problem = answer?.error?.message ?? `the server answered ${response.status}${answer ? "" : " without JSON"}`;
  throw Object.assign(new Error(problem), { status: response.status });
}

// The latest answer of one route, and its age. Each polls by itself, so one that hangs delays no other.
export class Feed {
  #question;
  #asked;
  #call;
  #timer;
  #since; // when the latest answer was asked for
  value;
  error;
  onchange = () => {};
  obstacle = () => null; // gives a reason not to trust an answer now

  // `question` gives the arguments of `ask`.
  constructor(question) {
    this.#question = question;
  }

  get age() {
    return this.#asked ? Date.now() - this.#since : 0;
  }

  // Why the value isn't current, or nothing if it is.
  get problem() {
    return this.error?.message ?? (this.age > OLD_MS ? "the server doesn't answer" : undefined);
  }

  stop() {
    this.#call?.abort();
    clearTimeout(this.#timer);
    this.#asked = this.value = this.error = undefined;
  }

  // Polls at once if the question has changed.
  follow() {
    if (JSON.stringify(this.#question()) !== this.#asked) this.poll();
  }

  async poll() {
    const [question, began] = [this.#question(), Date.now()];
    this.#call?.abort();
    const { signal } = (this.#call = new AbortController());
    this.#pollIn(PATIENCE_MS);
    if (JSON.stringify(question) !== this.#asked) {
      [this.#asked, this.#since, this.value, this.error] = [JSON.stringify(question), began];
      this.onchange();
    }
    try {
      if (this.obstacle()) throw new Error(this.obstacle());
      const value = await ask(question[0], { ...question[1], signal });
      if (signal.aborted) return;
      [this.value, this.#since, this.error] = [value, began];
    } catch (error) {
      if (signal.aborted) return;
      this.error = error;
    }
    this.#pollIn(REFRESH_MS);
    this.onchange();
  }

  #pollIn(ms) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.poll(), ms);
  }
}
