// Aliases, replicas, queues, gates and decisions.

/** @import { Alias, Decision, Pool } from "./api.js" */
import { bar, count, duration, element, percent, table } from "./dom.js";

/** @type {Record<string, string>} */
const MOODS = {
  serving: "good",
  warming: "wary",
  loading: "wary",
  sleeping: "wary",
  draining: "wary",
  ailing: "bad",
  frozen: "bad",
  unreachable: "bad",
  dead: "bad",
};
/** Beyond so many rows, a browser would spend the second between updates on drawing them. */
const MAX_ROWS = 256;

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);

/** @param {Alias[]} all */
export function aliases(all) {
  const mean = (/** @type {number | null} */ seconds) => (seconds === null ? "–" : duration(seconds));
  // Splits go first, so that they are never among the rest.
  const rows = all
    .toSorted((a, b) => Number(b.targets.length > 1) - Number(a.targets.length > 1))
    .flatMap(({ name, targets }) => {
      const weights = sum(targets.map(({ weight }) => weight ?? 0));
      return targets.map((one) => ({ ...one, name, weights, ended: sum(Object.values(one.requests)) }));
    });
  return table(
    rows.slice(0, MAX_ROWS),
    [
      { title: "Alias", cell: ({ name }) => name },
      { title: "Target", cell: ({ target }) => target },
      {
        title: "Weight",
        cell: ({ weight, weights }) =>
          weight === null ? element("span", "badge cool", "fallback") : bar([[weight / weights, "warm"]], percent(weight / weights)),
      },
      { title: "Requests", isNumber: true, cell: ({ ended }) => count(ended) },
      { title: "Errors", isNumber: true, cell: ({ requests }) => count(requests.failed + requests.declined + requests.refused) },
      { title: "Fell back", isNumber: true, cell: ({ fallbacks }) => count(sum(Object.values(fallbacks))) },
      { title: "First token", isNumber: true, cell: (one) => mean(one.first_token_seconds) },
      { title: "Whole reply", isNumber: true, cell: (one) => mean(one.request_seconds) },
      { title: "Output tokens", isNumber: true, cell: (one) => count(one.output_tokens / Math.max(1, one.requests.answered)) },
      { title: "Cached", isNumber: true, cell: (one) => percent(one.predicted_cached_tokens / one.prompt_tokens) },
    ],
    "",
  );
}

/** @param {Pool} pool */
export function replicas(pool) {
  const busiest = Math.max(4, ...pool.replicas.map(({ load }) => load.requests + load.foreign_requests));
  // Those in trouble go first, so that they are never among the rest.
  const all = pool.replicas.toSorted((a, b) => Number(a.state === "serving") - Number(b.state === "serving"));
  const rest = all.splice(MAX_ROWS).length;
  const shown = table(
    all,
    [
      { title: "Replica", cell: ({ id, rank }) => (rank === undefined ? id : `${id}@${rank}`) },
      { title: "State", cell: ({ state }) => element("span", `badge ${MOODS[state] ?? "muted"}`, state) },
      {
        title: "Requests",
        cell: ({ load: { requests, foreign_requests: foreign } }) =>
          bar(
            [[(requests + foreign) / busiest, "pale"], [requests / busiest, "warm"]],
            foreign > 0 ? `${requests}, and ${foreign} of others` : `${requests}`,
          ),
      },
      {
        title: "Cache",
        cell: ({ load, indexed_tokens: indexed, cache_tokens: size, host_cache_tokens: host = 0 }) => {
          const [used, filled] = [load.pinned_tokens / size, indexed / Math.max(size, host)];
          return bar([[filled, "pale"], [used, "warm"]], `${percent(used)} in use, ${percent(filled)} filled`);
        },
      },
      { title: "Prefill ahead", isNumber: true, cell: ({ load }) => count(load.active_prefill_tokens) },
      { title: "Tokens a second", isNumber: true, cell: (replica) => count(replica.prefill_tokens_per_second) },
      { title: "Models", cell: ({ problem, models }) => (problem ? complaint(problem) : (models ?? []).join(", ")) },
    ],
    "The pool has no replicas.",
  );
  return rest > 0 ? [shown, element("p", "muted", `And ${rest} more, which \`warmpath status\` lists.`)] : [shown];
}

/** @param {Pool} pool */
export function queues(pool) {
  return table(
    pool.classes,
    [
      { title: "Class", cell: ({ name, profile }) => (profile ? `${name} (${profile})` : name) },
      { title: "Waiting", isNumber: true, cell: (queue) => count(queue.requests) },
      { title: "Uncached tokens", isNumber: true, cell: (queue) => count(queue.uncached_tokens) },
      { title: "Cached tokens", isNumber: true, cell: (queue) => count(queue.cached_tokens) },
    ],
    "",
  );
}

/** @param {Pool} pool */
export function gates(pool) {
  return table(
    pool.gates,
    [
      { title: "Gate", cell: (gate) => gate.name },
      { title: "Guards", cell: ({ problem, policy_class }) => (problem ? complaint(problem) : (policy_class ?? "the pool")) },
      { title: "Budget", cell: ({ budget }) => bar([[budget, "good"]], percent(budget)) },
      { title: "Room", isNumber: true, cell: ({ room }) => (room === null ? "–" : count(room)) },
      {
        title: "Stopped",
        isNumber: true,
        cell: ({ decisions }) => count(sum(Object.values(decisions))),
      },
    ],
    "The pool has no gates.",
  );
}

/**
 * @param {Decision[]} recent
 * @param {Decision | undefined} shown
 * @param {(decision: Decision) => void} choose
 */
export function decisions(recent, shown, choose) {
  const cached = (/** @type {Decision} */ { rounds }) =>
    Math.max(0, ...rounds.flatMap((round) => round.candidates.filter((one) => one.is_chosen).map((one) => one.cached_tokens)));
  return table(
    recent,
    [
      { title: "Time", cell: ({ at }) => new Date(1000 * at).toLocaleTimeString("en-GB") },
      { title: "Model", cell: ({ model }) => model ?? "–" },
      { title: "Replica", cell: ({ replica, course }) => (replica ?? "–") + (course === "observe" ? " (not sent)" : "") },
      { title: "Reason", cell: ({ reason }) => element("span", `badge ${reason === "balance" ? "cool" : "warm"}`, reason) },
      { title: "Tokens", isNumber: true, cell: (decision) => count(decision.prompt_tokens) },
      { title: "Cached", isNumber: true, cell: (decision) => percent(cached(decision) / decision.prompt_tokens) },
      { title: "Waited", isNumber: true, cell: ({ waited_seconds: waited }) => (waited > 0 ? duration(waited) : "–") },
    ],
    "No request has come yet.",
    (line, decision) => {
      line.classList.toggle("chosen", decision.at === shown?.at);
      line.tabIndex = 0;
      // Not on the click, by which time the row may have been drawn anew.
      line.addEventListener("pointerdown", () => choose(decision));
      line.addEventListener("keydown", (event) => event.key === "Enter" && choose(decision));
    },
  );
}

/** @param {Decision | undefined} decision */
export function candidates(decision) {
  if (!decision) {
    return [element("p", "muted", "A decision's estimates are shown here.")];
  }
  return decision.rounds.flatMap(({ bucket, stage, policy, candidates: all }) => {
    const slowest = Math.max(...all.map((one) => one.first_token_seconds));
    const group = [bucket && `bucket ${bucket}`, stage !== "plain" && stage, `policy ${policy}`].filter(Boolean);
    const estimates = table(
      all,
      [
        { title: "Replica", cell: (one) => one.replica },
        { title: "Cached", isNumber: true, cell: (one) => count(one.cached_tokens) },
        { title: "Running", isNumber: true, cell: (one) => count(one.requests) },
        { title: "Backlog", isNumber: true, cell: (one) => count(one.backlog_tokens) },
        {
          title: "First token",
          cell: ({ first_token_seconds: seconds, is_chosen }) =>
            bar([[seconds / slowest, is_chosen ? "warm" : "cool"]], duration(seconds)),
        },
        {
          title: "Score",
          isNumber: true,
          cell: ({ obstacle, score }) => (obstacle ? element("span", "muted", obstacle) : (score?.toFixed(3) ?? "–")),
        },
      ],
      "It has no replicas.",
      (line, one) => line.classList.toggle("chosen", one.is_chosen),
    );
    return [element("h3", "", `${count(decision.prompt_tokens)} tokens, by ${group.join(", ")}`), estimates];
  });
}

/** @param {string} problem */
function complaint(problem) {
  return Object.assign(element("span", "bad", problem), { title: problem });
}
