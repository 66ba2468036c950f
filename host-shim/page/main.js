// Polls the admin address, and draws the pool that the address's fragment names.

/** @import { Decision, Pool, State, Step } from "./api.js" */
import { charts } from "./charts.js";
import { byId, count, element, percent } from "./dom.js";
import { aliases, candidates, decisions, gates, queues, replicas } from "./tables.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;

const chooser = /** @type {HTMLSelectElement} */ (byId("pool"));
/** @type {Decision[]} */
let recent = [];
/**
 * While one is chosen, the list stands still.
 * @type {Decision | undefined}
 */
let chosen;

/**
 * @template Reply
 * @param {string} path
 * @returns {Promise<Reply>}
 */
async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) {
    throw new Error(`${path} answers ${response.status}`);
  }
  return response.json();
}

async function update() {
  /** @type {State} */
  const state = await read("state");
  const pool = state.pools.find(({ name }) => `#${name}` === location.hash) ?? state.pools.at(0);
  drawHeader(state, pool);
  if (!pool) {
    return;
  }
  /** @type {[Step[], Decision[] | undefined]} */
  const [history, latest] = await Promise.all([
    read(`v1/pools/${pool.name}/history`),
    read(`v1/pools/${pool.name}/decisions`).catch(() => undefined),
  ]);
  byId("charts").replaceChildren(...charts(history));
  byId("rollout").hidden = !state.aliases;
  byId("aliases").replaceChildren(aliases(state.aliases ?? []));
  byId("replicas").replaceChildren(...replicas(pool));
  byId("queues").replaceChildren(queues(pool));
  byId("gates").replaceChildren(gates(pool));
  // Drawing them anew would take the keyboard's focus away.
  const isInUse = chosen || byId("decisions").querySelector(":focus-visible");
  if (!latest) {
    byId("decisions").replaceChildren(element("p", "muted", "They are shown only to the operator, on the shim's own machine or through a forwarded port."));
  } else if (!isInUse) {
    recent = latest;
    show(undefined);
  }
}

/**
 * @param {State} state
 * @param {Pool | undefined} pool
 */
function drawHeader(state, pool) {
  setReadiness(state.ready ? "Ready" : "Not ready", state.ready ? "good" : "bad");
  const facts = pool ? [`pool ${pool.name}`, `policy ${pool.policy}`] : ["no Envoy has attached yet"];
  if (pool?.peers) {
    facts.push(`other proxies: ${pool.peers.count}`);
  }
  byId("summary").textContent = facts.join(" · ");

  const names = state.pools.map(({ name }) => name);
  byId("chooser").hidden = names.length < 2;
  if (names.join() !== Array.from(chooser.options, (option) => option.value).join()) {
    chooser.replaceChildren(...names.map((name) => new Option(name, name, false, name === pool?.name)));
  }

  const problems = [...Object.values(state.problems ?? {}), ...(pool?.problems ?? []), pool?.peers?.problem ?? []];
  const notes = problems.flat().map((problem) => element("li", "bad", problem));
  if (pool?.observe_only && pool.trial) {
    const { requests, agreements, forgone_cached_tokens: forgone } = pool.trial;
    const note = `Only observing. Envoy took Warmpath's choice for ${percent(agreements / requests)} of ${count(requests)} requests, and missed ${count(forgone)} cached tokens.`;
    notes.push(element("li", "cool", note));
  }
  byId("problems").replaceChildren(...notes);
}

/**
 * @param {string} text
 * @param {string} mood
 */
function setReadiness(text, mood) {
  const badge = byId("readiness");
  // A screen reader speaks each change.
  if (badge.textContent !== text) {
    Object.assign(badge, { textContent: text, className: `badge ${mood}` });
  }
}

/** @param {Decision | undefined} decision The latest, if none is given. */
function show(decision) {
  chosen = decision;
  byId("follow").hidden = !chosen;
  byId("decisions").replaceChildren(decisions(recent, chosen ?? recent.at(0), show));
  byId("candidates").replaceChildren(...candidates(chosen ?? recent.at(0)));
}

async function poll() {
  try {
    if (!document.hidden) {
      await update();
      document.body.classList.remove("stale");
    }
  } catch (error) {
    console.warn(error);
    setReadiness("The shim does not answer", "bad");
    document.body.classList.add("stale");
  }
  setTimeout(poll, INTERVAL_MS);
}

byId("follow").addEventListener("click", () => show(undefined));
chooser.addEventListener("change", () => {
  location.hash = chooser.value;
  chosen = undefined;
});
void poll();
