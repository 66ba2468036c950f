// A pool's replicas, with those in trouble first.

/** @import { Pool, Replica } from "./api.js" */
/** @import { Column } from "./table.js" */
import { badge, bar, count, element, percent, sum } from "./dom.js";
import { meaning, meanings } from "./shim.js";
import { table } from "./table.js";

const TROUBLE = ["failing", "ailing", "frozen", "unreachable", "dead"];
/** In the order in which they are listed. */
const MOODS = ["bad", "wary", "good"];

/** @param {Replica} replica */
const mood = ({ state }) => (TROUBLE.includes(state) ? "bad" : state === "serving" ? "good" : "wary");

/** @param {Replica} replica */
const name = ({ id, rank }) => (rank === undefined ? id : `${id}@${rank}`);

/** @param {Replica} replica */
const requests = ({ load }) => load.requests + load.foreign_requests;

/**
 * Zero where the speed is only assumed, or the replica is down.
 * @param {Replica} replica
 */
const speed = ({ guesses, reachable, prefill_tokens_per_second: rate }) =>
  reachable && !guesses.includes("prefill_tokens_per_second") ? rate : 0;

/** @param {Replica} replica */
const remark = ({ problem, models }) => problem ?? (models ?? []).join(", ");

/**
 * @param {Pool} pool
 * @param {string} filter Only replicas that show this text are listed.
 */
export function replicas(pool, filter) {
  const busiest = Math.max(4, ...pool.replicas.map(requests));
  const text = filter.trim().toLowerCase();
  const matches = (/** @type {Replica} */ one) =>
    [name(one), one.url, one.state, one.stage, remark(one)].join(" ").toLowerCase().includes(text);
  const rows = pool.replicas.filter(matches).sort((a, b) => MOODS.indexOf(mood(a)) - MOODS.indexOf(mood(b)));
  /** @type {Column<Replica>[]} */
  const stage = pool.replicas.some((one) => one.stage)
    ? [{ title: "Stage", help: "The part of a split request that it runs.", cell: (one) => one.stage ?? "both", order: (one) => one.stage ?? "" }]
    : [];
  return table(rows, {
    name: "Replicas",
    key: (one) => `${one.url} ${one.rank}`,
    whenEmpty: text ? "No replica matches the filter." : "The pool has no replicas.",
    words: meanings(rows.map(({ state }) => state)),
    columns: [
      {
        title: "Replica",
        help: "Its id, and its data-parallel rank if it has one.",
        kind: "text",
        cell: name,
        order: name,
        total: ({ length }) => (text ? `${length} of ${pool.replicas.length}` : `All ${length}`),
      },
      {
        title: "State",
        help: "Whether it takes requests.",
        cell: (one) => badge(one.state, mood(one), meaning(one.state)),
        order: (one) => `${MOODS.indexOf(mood(one))} ${one.state}`,
        total: (all) => `${all.filter(({ state }) => ["serving", "warming"].includes(state)).length} serving`,
      },
      ...stage,
      {
        title: "Requests",
        help: "Its requests in flight. The pale part did not come through this proxy.",
        cell: (one) => bar([[requests(one) / busiest, "pale"], [one.load.requests / busiest, "warm"]], `${requests(one)}`),
        order: (one) => -requests(one),
        total: (all) => `${sum(all.map(requests))}`,
      },
      {
        title: "Cache",
        help: "The shares of its KV cache that running requests hold, and that known prompts fill.",
        cell: cache,
        order: (one) => -one.load.pinned_tokens / one.cache_tokens,
      },
      {
        title: "Prefill ahead",
        help: "The uncached prompt tokens of its requests that have no output yet.",
        kind: "number",
        cell: ({ load }) => count(load.active_prefill_tokens),
        order: ({ load }) => load.active_prefill_tokens,
        total: (all) => count(sum(all.map(({ load }) => load.active_prefill_tokens))),
      },
      {
        title: "Prefill speed",
        help: "The prompt tokens that it computes in a second, as measured by its first tokens. A dash means not measured, or down.",
        kind: "number",
        cell: (one) => (speed(one) > 0 ? `${count(speed(one))}/s` : "–"),
        order: speed,
        total: (all) => (all.some(speed) ? `${count(sum(all.map(speed)))}/s` : ""),
      },
      {
        title: "Models or cause",
        help: "The models that it serves, or else why it is in trouble.",
        kind: "text",
        cell: (one) => element("span", one.problem ? "bad" : "", remark(one)),
        order: remark,
      },
    ],
  });
}

/** @param {Replica} replica */
function cache({ load, guesses, reachable, indexed_tokens: indexed, cache_tokens: size, host_cache_tokens: host = 0 }) {
  if (!reachable) {
    return "–";
  } else if (guesses.includes("cache_tokens")) {
    return `${count(load.pinned_tokens)} tokens in use, size unknown`;
  }
  const [used, filled] = [load.pinned_tokens / size, indexed / Math.max(size, host)];
  return bar([[filled, "pale"], [used, "warm"]], `${percent(used)} in use, ${percent(filled)} filled`);
}
