// Polls the admin address, and draws the pool that the address's fragment names.

/** @import { Decision, OutcomeStep, Pool, State, Step, Story } from "./api.js" */
import { gates, queues, tenants, waiters } from "./admission.js";
import { charts } from "./charts.js";
import { candidates, decisionKey, decisions } from "./decisions.js";
import { byId, count, draw, drawSection, duration, element, field, note, percent, withAttributes } from "./dom.js";
import { replicas } from "./replicas.js";
import { errors, requests, story, storyKey } from "./requests.js";
import { Denied, hasToken, loadGlossary, read, setToken } from "./shim.js";
import { sortOnClick } from "./table.js";
import { aliases, batches, conversations } from "./work.js";

const INTERVAL_MS = 1000;
const STALE_MS = 3000;
/** @type {Record<string, [text: string, mood: string]>} */
const HEALTH = { healthy: ["Healthy", "good"], degraded: ["Degraded", "wary"], outage: ["Outage", "bad"] };
/** @type {Record<string, string>} */
const SEVERITIES = { critical: "bad", warning: "wary", info: "cool" };

/** @typedef {{ decisions: Decision[], requests: Story[], waiters: Story[], chosen: Story[] }} Private */
/** @typedef {{ state: State, pool?: Pool, history: Step[], outcomes: OutcomeStep[], own: Private | Denied, at: number }} Snapshot */

/** @type {Snapshot | undefined} */
let snapshot;
/**
 * What the reader has chosen. It stays in its list when newer entries would push it out.
 * @type {{ request?: Story, decision?: Decision }}
 */
const chosen = {};
/** Numbers the updates, so that a slow one cannot overwrite a later one. */
let updates = 0;
let isPaused = false;
let isLost = false;

/** @returns {Promise<Snapshot>} */
async function load() {
  /** @type {[State, void]} */
  const [state] = await Promise.all([read("state"), loadGlossary()]);
  const pool = state.pools.find(({ name }) => `#${name}` === location.hash) ?? state.pools.at(0);
  /** @type {<Item>(route: string) => Promise<Item[]>} */
  const ofPool = async (route) => (pool ? read(`v1/pools/${pool.name}/${route}`) : []);
  /** @type {(query: Record<string, string>) => Promise<Story[]>} */
  const find = (query) => read(`v1/requests?${new URLSearchParams(query)}`);
  const loadPrivate = async () => {
    const search = field("search").value.trim();
    const listed = await find({ list: field("list").value, search });
    /** @type {[Decision[], Story[], Story[], Story[]]} */
    const [decisions, waiters, exact, again] = await Promise.all([
      ofPool("decisions"),
      find({ list: "waiting" }),
      search ? find({ id: search }) : [],
      chosen.request ? find({ id: chosen.request.id }) : [],
    ]);
    return { decisions, waiters, requests: exact.length > 0 ? exact : listed, chosen: again };
  };
  /** @type {[Step[], OutcomeStep[], Private | Denied]} */
  const [history, outcomes, own] = await Promise.all([
    ofPool("history"),
    ofPool("outcomes"),
    loadPrivate().catch((error) => (error instanceof Denied ? error : Promise.reject(error))),
  ]);
  return { state, pool, history, outcomes, own, at: Date.now() };
}

async function update() {
  const number = ++updates;
  const loaded = await load().catch((error) => console.warn(error));
  if (number === updates) {
    [snapshot, isLost] = [loaded ?? snapshot, !loaded];
    drawAll();
  }
}

function drawAll() {
  drawHealth();
  if (!snapshot) {
    return;
  }
  const { state, pool, history, outcomes, own } = snapshot;
  drawHeader(state, pool);
  drawAlarms(state, pool);
  drawSection("tenants", state.tenants ? tenants(state.tenants) : []);
  drawSection("aliases", aliases(state.aliases ?? []));
  drawPrivate(own);
  if (pool) {
    draw("charts", ...charts(history, outcomes));
    drawSection("errors", errors(outcomes));
    draw("replicas", ...replicas(pool, field("filter").value));
    draw("queues", ...queues(pool));
    draw("gates", ...gates(pool));
    drawSection("conversations", conversations(pool));
    drawSection("batches", batches(pool, state.batch_jobs));
  }
}

function drawHealth() {
  const { health = "", ready } = snapshot?.state ?? {};
  const own = ready || health === "outage" ? HEALTH[health] : [snapshot ? "Not ready" : "Connecting", "wary"];
  const [text, mood] = isLost ? ["The shim does not answer", "bad"] : own;
  draw("health", text);
  byId("health").className = `badge ${mood}`;
  document.title = `${text} · Warmpath`;
  const age = snapshot ? Date.now() - snapshot.at : 0;
  const isStale = snapshot !== undefined && (isLost || age > STALE_MS);
  document.body.classList.toggle("stale", isStale);
  draw("age", ...(isStale ? [`These figures are ${duration(Math.ceil(age / 1000))} old.`] : []));
}

/**
 * @param {State} state
 * @param {Pool | undefined} pool
 */
function drawHeader({ pools }, pool) {
  const serving = (/** @type {Pool} */ one) => `${one.serving} of ${one.replicas.filter((it) => !it.is_removed).length} serving`;
  const facts = pool ? [`pool ${pool.name}`, serving(pool), `policy ${pool.policy}`] : [];
  draw("summary", [...facts, ...(pool?.peers ? [`other proxies: ${pool.peers.count}`] : [])].join(" · "));
  byId("chooser").hidden = pools.length < 2;
  draw("pool", ...pools.map((one) => withAttributes(new Option(`${one.name} (${serving(one)})`, one.name), { "data-key": one.name })));
  if (pool && field("pool").value !== pool.name) {
    field("pool").value = pool.name;
  }
}

/**
 * @param {State} state
 * @param {Pool | undefined} shown
 */
function drawAlarms({ alarms, pools }, shown) {
  const items = alarms.map(({ severity, pool, message }) => {
    const link = pool && pools.length > 1 ? [withAttributes(element("a", "", `Pool ${pool}`), { href: `#${pool}` }), ": "] : [];
    const text = link.length > 0 ? message : message.replace(/^(it|its|the|no|an|a|gate) /, (word) => word[0].toUpperCase() + word.slice(1));
    return element("li", SEVERITIES[severity], ...link, text);
  });
  if (shown?.observe_only && shown.trial) {
    const { requests, agreements, forgone_cached_tokens: forgone } = shown.trial;
    const text = `Only observing. Envoy took Warmpath's choice for ${percent(agreements / requests)} of ${count(requests)} requests, and missed ${count(forgone)} cached tokens.`;
    items.push(element("li", "cool", text));
  }
  draw("alarms", ...items);
}

/** @param {Private | Denied} own */
function drawPrivate(own) {
  byId("login").hidden = !(own instanceof Denied && own.wantsToken);
  if (own instanceof Denied) {
    draw("login-reason", hasToken() ? "That is not this shim's token." : "Single requests show what is cached, so they need the shim's WARMPATH_ADMIN_TOKEN.");
    drawSection("waiters", []);
    for (const id of ["requests", "story", "decisions", "candidates"]) {
      draw(id, note(own.wantsToken ? "Enter the admin token at the top to see this." : own.message));
    }
    return;
  }
  drawSection("waiters", own.waiters.length > 0 ? waiters(own.waiters, storyKey) : []);
  const key = chosen.request && storyKey(chosen.request);
  chosen.request = own.chosen.find((one) => storyKey(one) === key) ?? chosen.request;
  const [listed, request] = withChosen("requests", own.requests, chosen.request, storyKey);
  draw("requests", ...requests(listed, request, field("search").value ? "No request in this list matches." : "This list has no request yet."));
  draw("story", ...story(request));
  const [sample, decision] = withChosen("decisions", own.decisions, chosen.decision, decisionKey);
  draw("decisions", ...decisions(sample, decision));
  draw("candidates", ...candidates(decision));
}

/**
 * The rows last drawn in each list that can be chosen from.
 * @type {Map<string, unknown[]>}
 */
const drawn = new Map();

/**
 * A list with the rows that are chosen or have the focus, and the row whose details are shown.
 * @template Row
 * @param {string} id
 * @param {Row[]} latest
 * @param {Row | undefined} choice
 * @param {(row: Row) => string} key
 * @returns {[Row[], Row | undefined]}
 */
function withChosen(id, latest, choice, key) {
  const focused = choiceAt(byId(id).querySelector(":focus"));
  const before = /** @type {Row[]} */ (drawn.get(id) ?? []);
  const kept = [...before.filter((row) => key(row) === focused), ...(choice ? [choice] : [])];
  const rows = new Map(latest.map((row) => [key(row), row]));
  kept.forEach((row) => rows.has(key(row)) || rows.set(key(row), row));
  drawn.set(id, [...rows.values()]);
  return [[...rows.values()], choice ? rows.get(key(choice)) : latest.at(0)];
}

/** @param {Element | null} target */
const choiceAt = (target) => /** @type {HTMLElement | null | undefined} */ (target?.closest("[data-choice]"))?.dataset.choice;

/** @param {Element} target */
function choose(target) {
  const key = choiceAt(target);
  if (!key || !snapshot || snapshot.own instanceof Denied) {
    return false;
  } else if (target.closest("#decisions")) {
    chosen.decision = /** @type {Decision[]} */ (drawn.get("decisions")).find((one) => decisionKey(one) === key);
    return true;
  }
  const stories = [.../** @type {Story[]} */ (drawn.get("requests")), ...snapshot.own.waiters];
  chosen.request = stories.find((one) => storyKey(one) === key);
  if (target.closest("#waiters")) {
    byId("story").scrollIntoView({ block: "nearest" });
  }
  return true;
}

async function poll() {
  if (!document.hidden && !isPaused) {
    await update();
  }
  setTimeout(poll, INTERVAL_MS);
}

/**
 * @param {string} id
 * @param {string} type
 * @param {(event: Event) => void} handle
 */
const on = (id, type, handle) => byId(id).addEventListener(type, handle);

/** @param {"request" | "decision"} kind */
function follow(kind) {
  chosen[kind] = undefined;
  void update();
}

document.addEventListener("click", ({ target }) => target instanceof Element && (sortOnClick(target) || choose(target)) && drawAll());
addEventListener("hashchange", () => follow("decision"));
on("pool", "change", () => (location.hash = field("pool").value));
on("filter", "input", drawAll);
on("search", "input", () => follow("request"));
on("list", "change", () => follow("request"));
on("follow-request", "click", () => follow("request"));
on("follow-decision", "click", () => follow("decision"));
on("pause", "click", () => {
  isPaused = !isPaused;
  draw("pause", isPaused ? "Resume" : "Pause");
});
on("login", "submit", (event) => {
  event.preventDefault();
  setToken(field("token").value);
  field("token").value = "";
  void update();
});
// The age must grow while a call hangs, too.
setInterval(drawHealth, INTERVAL_MS);
void poll();
