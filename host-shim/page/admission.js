// Tenants, waiting requests, queues and gates.

/** @import { Gate, Pool, Story, Tenant } from "./api.js" */
/** @import { Column } from "./table.js" */
import { badge, bar, count, duration, element, percent, sum } from "./dom.js";
import { meaning } from "./shim.js";
import { table } from "./table.js";

/** @param {Tenant[]} all */
export function tenants(all) {
  /** @type {(title: string, help: string, read: (one: Tenant) => number) => Column<Tenant>} */
  const figure = (title, help, read) => ({
    title,
    help,
    kind: "number",
    cell: (one) => count(read(one)),
    order: read,
    total: (rows) => count(sum(rows.map(read))),
  });
  /** @type {(title: string, help: string, read: (one: Tenant) => number | null) => Column<Tenant>} */
  const time = (title, help, read) => ({ title, help, kind: "number", cell: (one) => duration(read(one)), order: (one) => read(one) ?? 0 });
  const cached = (/** @type {Tenant} */ one) => one.cached_tokens / one.prompt_tokens || 0;
  const isSpent = (/** @type {Tenant} */ one) => Number(one.quotas.some((quota) => quota.is_spent));
  return table(all.toSorted((a, b) => isSpent(b) - isSpent(a)), {
    name: "Tenants",
    key: (one) => one.name,
    whenEmpty: "The configuration lists no tenant, so every request gets 401.",
    columns: [
      { title: "Tenant", help: "Its name under tenants.", kind: "text", cell: (one) => one.name, order: (one) => one.name, total: () => "All" },
      figure("Running", "Its requests on replicas, counted once a second.", (one) => one.running),
      figure("Waiting", "Its requests that wait in the proxy.", (one) => one.waiting),
      figure("Answered", "Its requests that an engine has answered.", (one) => one.requests.answered),
      figure("Failed", "Those that an engine has failed or turned down.", (one) => one.requests.failed + one.requests.declined),
      figure("Refused", "Those that Warmpath has refused.", (one) => one.requests.refused),
      figure("Prompt", "Prompt tokens: as replies report them, or else estimated.", (one) => one.prompt_tokens),
      { title: "Cached", help: "The share of those that was cached.", kind: "number", cell: (one) => percent(cached(one)), order: cached },
      figure("Output", "Generated tokens.", (one) => one.output_tokens),
      time("Wait", "The mean wait in the proxy.", (one) => one.wait_seconds),
      time("First token", "The mean time to a stream's first token.", (one) => one.first_token_seconds),
      {
        title: "Limits",
        help: "What it had left of each limit after its last request.",
        cell: ({ quotas }) =>
          element("div", "", ...quotas.map(({ name, remaining, limit, is_spent }) => {
            const left = is_spent ? badge("spent", "bad") : bar([[remaining / limit, "good"]], `${count(remaining)} of`);
            return element("div", "", left, ` ${count(limit)} ${name.replaceAll("_", " ")}`);
          })),
      },
    ],
  });
}

/**
 * @param {Story[]} all
 * @param {(story: Story) => string} key
 */
export function waiters(all, key) {
  return table(all, {
    name: "Waiting",
    key,
    whenEmpty: "",
    isChoosable: true,
    columns: [
      { title: "Request", help: "Its id. Choose it for its story.", kind: "text", cell: (one) => one.id },
      { title: "Tenant", help: "Whose it is.", kind: "text", cell: (one) => one.tenant ?? "–" },
      { title: "Model", help: "The name that it asks for.", kind: "text", cell: (one) => one.model ?? "–" },
      { title: "Class", help: "The queue that it is in.", cell: (one) => one.policy_class ?? "–" },
      { title: "Tokens", help: "Its prompt's estimated length.", kind: "number", cell: (one) => count(one.prompt_tokens) },
      { title: "Waited", help: "How long it has waited so far.", kind: "number", cell: (one) => duration(one.waited_seconds) },
      {
        title: "Because",
        help: "What it waits for.",
        kind: "text",
        cell: ({ wait_cause: cause, gate }) => `${meaning(cause ?? "")} (${gate ? `gate ${gate}` : cause})`,
      },
    ],
  });
}

/** @param {Pool} pool */
export function queues(pool) {
  return table(pool.classes, {
    name: "Queues",
    key: ({ name, profile }) => `${name} ${profile}`,
    whenEmpty: "",
    columns: [
      { title: "Class", help: "A policy class, and the model whose profile has it.", kind: "text", cell: ({ name, profile }) => (profile ? `${name} (${profile})` : name) },
      { title: "Waiting", help: "The requests in its queue.", kind: "number", cell: (one) => count(one.requests) },
      { title: "Uncached tokens", help: "Their prompt tokens that no replica has cached.", kind: "number", cell: (one) => count(one.uncached_tokens) },
      { title: "Cached tokens", help: "Their other prompt tokens.", kind: "number", cell: (one) => count(one.cached_tokens) },
    ],
  });
}

/** @param {Pool} pool */
export function gates(pool) {
  const budget = (/** @type {Gate} */ { budget, spent_by: spent }) =>
    spent ? badge(`spent by ${spent} ${spent > 1 ? "tenants" : "tenant"}`, "bad") : bar([[budget, "good"]], percent(budget));
  return table(pool.gates, {
    name: "Gates",
    key: ({ name, profile, policy_class }) => `${name} ${profile} ${policy_class}`,
    whenEmpty: "The pool has no gates.",
    columns: [
      { title: "Gate", help: "Its name, or else its type.", kind: "text", cell: (one) => one.name },
      {
        title: "Guards",
        help: "The class whose requests must pass it, or else why it cannot read its source.",
        kind: "text",
        cell: ({ problem, policy_class }) => (problem ? element("span", "bad", problem) : (policy_class ?? "the pool")),
      },
      { title: "Budget", help: "The share that it still admits. For a quota, that of the tenant with the least left.", cell: budget },
      { title: "Room", help: "How many more requests it admits now.", kind: "number", cell: ({ room }) => (room === null ? "–" : count(room)) },
      { title: "Stopped", help: "The requests that it has held or refused.", kind: "number", cell: ({ decisions }) => count(sum(Object.values(decisions))) },
    ],
  });
}
