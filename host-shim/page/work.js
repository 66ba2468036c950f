// Aliases and their splits, conversations and batch work. Each has no content until it is used.

/** @import { Alias, Pool, State } from "./api.js" */
import { badge, bar, count, duration, element, percent, sum } from "./dom.js";
import { table } from "./table.js";

/** @param {Alias[]} all */
export function aliases(all) {
  // Splits go first, so that they are never among the rest.
  const rows = all
    .toSorted((a, b) => Number(b.targets.length > 1) - Number(a.targets.length > 1))
    .flatMap(({ name, targets }) => {
      const weights = sum(targets.map(({ weight }) => weight ?? 0));
      return targets.map((one) => ({ ...one, name, weights }));
    });
  if (rows.length === 0) {
    return [];
  }
  return table(rows, {
    name: "Aliases",
    key: ({ name, target }) => `${name} ${target}`,
    whenEmpty: "",
    columns: [
      { title: "Alias", help: "The name that clients ask for.", kind: "text", cell: ({ name }) => name },
      { title: "Target", help: "A model or pool that serves it.", kind: "text", cell: ({ target }) => target },
      {
        title: "Weight",
        help: "The target's share of new conversations.",
        cell: ({ weight, weights }) => (weight === null ? badge("fallback", "cool") : bar([[weight / weights, "warm"]], percent(weight / weights))),
      },
      { title: "Requests", help: "Those that ended at the target.", kind: "number", cell: ({ requests }) => count(sum(Object.values(requests))) },
      { title: "Errors", help: "Those that failed or were refused.", kind: "number", cell: ({ requests }) => count(requests.failed + requests.declined + requests.refused) },
      { title: "Fell back", help: "Those that left it for another target.", kind: "number", cell: ({ fallbacks }) => count(sum(Object.values(fallbacks))) },
      { title: "First token", help: "The mean time to a stream's first token.", kind: "number", cell: (one) => duration(one.first_token_seconds) },
      { title: "Whole reply", help: "The mean time to an answer's end.", kind: "number", cell: (one) => duration(one.request_seconds) },
      { title: "Output tokens", help: "The mean length of an answer.", kind: "number", cell: (one) => count(one.output_tokens / Math.max(1, one.requests.answered)) },
      { title: "Cached", help: "The share of prompt tokens predicted to be cached.", kind: "number", cell: (one) => percent(one.predicted_cached_tokens / one.prompt_tokens) },
    ],
  });
}

/** @param {Pool} pool */
export function conversations({ conversations: { parked, ttl_seconds: ttl, working_set_replicas: needed }, replicas, serving }) {
  const held = sum(replicas.map((one) => one.conversations?.count ?? 0));
  if (held + parked === 0) {
    return [];
  }
  return table([held], {
    name: "Conversations",
    key: () => "",
    whenEmpty: "",
    columns: [
      { title: "In caches", help: "The long conversations that are running, or are expected back.", cell: () => count(held) },
      { title: "Parked", help: "Long prompts that wait until a cache has room for them.", kind: "number", cell: () => count(parked) },
      { title: "Caches needed", help: "How many replicas' caches all of them would fill.", cell: () => bar([[needed / serving, "warm"]], `${needed.toFixed(1)} of ${serving}`) },
      { title: "Time to live", help: "How long an idle conversation keeps its room, as learned from the pauses between turns.", kind: "number", cell: () => duration(ttl) },
    ],
  });
}

/**
 * @param {Pool} pool
 * @param {State["batch_jobs"]} jobs
 */
export function batches({ batch_work: work }, jobs = {}) {
  const rows = Object.entries(jobs).map(([id, job]) => ({ id, ...job }));
  if (!work && rows.length === 0) {
    return [];
  }
  const { running = 0, dedicated_replicas: dedicated = 0, evictions = 0 } = work ?? {};
  const summary = `Running in this pool: ${count(running)}. Replicas set aside: ${dedicated}. Stopped to make room for interactive work: ${count(evictions)}.`;
  const jobTable = table(rows, {
    name: "Batch jobs",
    key: ({ id }) => id,
    whenEmpty: "No job of the Batch API runs on this proxy.",
    columns: [
      { title: "Job", help: "Its id in the Batch API.", kind: "text", cell: ({ id }) => id },
      { title: "Model", help: "The model of its lines.", kind: "text", cell: ({ model }) => model ?? "–" },
      { title: "Done", help: "Its lines that have a result.", cell: ({ completed, failed, total }) => bar([[(completed + failed) / total, "good"]], `${count(completed + failed)} of ${count(total)}`) },
      { title: "Failed", help: "Those whose result is an error.", kind: "number", cell: ({ failed }) => count(failed) },
      { title: "Due in", help: "The time until it expires.", kind: "number", cell: ({ expires_at: due }) => duration(Math.max(0, due - Date.now() / 1000)) },
    ],
  });
  return [element("p", "", summary), ...jobTable];
}
