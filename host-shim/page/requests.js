// Why requests went unanswered, the list of requests, and the story of one.

/** @import { OutcomeStep, Story } from "./api.js" */
import { sparkline } from "./charts.js";
import { badge, clock, count, definitions, duration, element, note, sum } from "./dom.js";
import { meaningOfError } from "./shim.js";
import { table } from "./table.js";

/** @type {Record<string, string>} */
const MOODS = { answered: "good", failed: "bad", refused: "wary", declined: "wary" };
/** @type {[string, string][]} */
const OUTCOMES = [
  ["failed", "A replica failed it, or could not be reached."],
  ["declined", "An engine turned it down, as with a 400."],
  ["refused", "Warmpath turned it down."],
  ["cancelled", "Its client left before any output."],
];

/** @param {Story} story */
export const storyKey = ({ id, at }) => `${id} ${at}`;

/** @param {OutcomeStep[]} steps */
export function errors(steps) {
  const kinds = new Map(steps.flatMap(({ counts }) => counts).map((one) => [`${one.outcome} ${one.reason}`, one]));
  const end = steps.at(-1)?.at ?? 0;
  const rows = [...kinds].flatMap(([key, { outcome, reason }]) => {
    const own = steps.map(({ at, seconds, counts }) => {
      const found = counts.filter((one) => one.outcome === outcome && one.reason === reason);
      return { at, seconds, count: sum(found.map((one) => one.count)) };
    });
    const since = (/** @type {number} */ start) => sum(own.filter(({ at }) => at > start).map((step) => step.count));
    return reason ? [{ key, outcome, reason, own, lately: since(end - 60), all: since(0) }] : [];
  });
  if (rows.length === 0) {
    return [];
  }
  return table(rows.sort((a, b) => b.lately - a.lately || b.all - a.all), {
    name: "Unanswered requests",
    key: ({ key }) => key,
    whenEmpty: "",
    words: OUTCOMES,
    columns: [
      { title: "Reason", help: "The error's code, or what the last replica did. Requests that reached no pool are counted in every pool.", cell: ({ reason }) => reason },
      { title: "Outcome", help: "Who ended the request.", cell: ({ outcome }) => badge(outcome, MOODS[outcome]) },
      { title: "Last minute", help: "How many ended so in the last minute.", kind: "number", cell: ({ lately }) => count(lately) },
      { title: "Ten minutes", help: "How many ended so in the last ten minutes.", kind: "number", cell: ({ all }) => count(all) },
      {
        title: "Over time",
        help: "Their rate, over the same time as the charts.",
        cell: ({ own, reason, outcome }) =>
          sparkline(own, { name: reason, colour: outcome === "failed" ? "bad" : "warm", ratio: (step) => [step.count, step.seconds] }),
      },
      { title: "Meaning", help: "What the reason means.", kind: "text", cell: ({ outcome, reason }) => meaningOfError(outcome, reason) },
    ],
  });
}

/**
 * @param {Story[]} all
 * @param {Story | undefined} shown
 * @param {string} whenEmpty
 */
export function requests(all, shown, whenEmpty) {
  return table(all, {
    name: "Requests",
    key: storyKey,
    whenEmpty,
    words: OUTCOMES,
    isChoosable: true,
    isChosen: (one) => one === shown,
    columns: [
      { title: "Time", help: "Its arrival. Choose it for its story.", cell: ({ at }) => clock(at) },
      { title: "Tenant", help: "Whose it is.", kind: "text", cell: ({ tenant }) => tenant ?? "–" },
      { title: "Model", help: "The name that it asked for, or else its path.", kind: "text", cell: ({ model, path }) => model ?? path },
      {
        title: "Outcome",
        help: "How it ended, with the status of an error.",
        cell: ({ outcome, status, reason }) =>
          badge(reason && status ? `${outcome} ${status}` : outcome, MOODS[outcome] ?? "cool", reason ? meaningOfError(outcome, reason) : undefined),
      },
      { title: "Waited", help: "Its time in the proxy's queues.", kind: "number", cell: ({ waited_seconds: waited }) => duration(waited || null) },
      { title: "First token", help: "The time to its first token, if it was streamed.", kind: "number", cell: (one) => duration(one.first_token_seconds) },
      { title: "Total", help: "The time to its end.", kind: "number", cell: (one) => duration(one.seconds) },
    ],
  });
}

/** @param {Story | undefined} one */
export function story(one) {
  if (!one) {
    return [note("Choose a request to see what happened to it.")];
  }
  const facts = Object.entries({ model: one.model, tenant: one.tenant, pool: one.pool, class: one.policy_class });
  const known = facts.filter(([, value]) => value).map((pair) => pair.join(" "));
  return [
    element("h3", "", element("span", "", one.id), ` · ${[one.path, ...known].join(" · ")}`),
    element("p", "", one.summary),
    definitions(one.events.map(({ seconds, text }) => [duration(seconds), text])),
  ];
}
