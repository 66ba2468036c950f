// A sample of the routing decisions, and how the candidates compared in one.

/** @import { Decision } from "./api.js" */
import { badge, bar, clock, count, duration, element, note, percent } from "./dom.js";
import { meaning, meanings } from "./shim.js";
import { table } from "./table.js";

/** @param {Decision} decision */
export const decisionKey = ({ at, replica }) => `${at} ${replica}`;

/**
 * @param {Decision[]} recent
 * @param {Decision | undefined} shown
 */
export function decisions(recent, shown) {
  const cached = (/** @type {Decision} */ { rounds }) =>
    Math.max(0, ...rounds.flatMap((round) => round.candidates.filter((one) => one.is_chosen).map((one) => one.cached_tokens)));
  return table(recent, {
    name: "Decisions",
    key: decisionKey,
    whenEmpty: "No request has been sent to a replica yet.",
    words: meanings(recent.map(({ reason }) => reason)),
    isChoosable: true,
    isChosen: (one) => one === shown,
    columns: [
      { title: "Time", help: "When it was made. Choose it for its candidates.", cell: ({ at }) => clock(at) },
      { title: "Model", help: "The request's model.", kind: "text", cell: ({ model }) => model ?? "–" },
      { title: "Replica", help: "The one that was picked.", kind: "text", cell: ({ replica, course }) => (replica ?? "–") + (course === "observe" ? " (not sent)" : "") },
      { title: "Reason", help: "What set that replica apart.", cell: ({ reason }) => badge(reason, reason === "balance" ? "cool" : "warm", meaning(reason)) },
      { title: "Tokens", help: "The prompt's estimated length.", kind: "number", cell: (one) => count(one.prompt_tokens) },
      { title: "Cached", help: "The share of it that the replica was believed to have cached.", kind: "number", cell: (one) => percent(cached(one) / one.prompt_tokens) },
      { title: "Waited", help: "The request's time in the proxy's queues.", kind: "number", cell: ({ waited_seconds: waited }) => duration(waited || null) },
    ],
  });
}

/** @param {Decision | undefined} decision */
export function candidates(decision) {
  if (!decision) {
    return [note("A decision's estimates are shown here.")];
  }
  return decision.rounds.flatMap(({ bucket, stage, policy, candidates: all }) => {
    const slowest = Math.max(...all.map((one) => one.first_token_seconds));
    const group = [bucket && `bucket ${bucket}`, stage !== "plain" && stage, `policy ${policy}`].filter(Boolean);
    const estimates = table(all, {
      name: "Candidates",
      key: (one) => one.replica,
      whenEmpty: "It has no replicas.",
      isChosen: (one) => one.is_chosen,
      columns: [
        { title: "Replica", help: "The one that was picked comes first.", kind: "text", cell: (one) => one.replica },
        { title: "Cached", help: "The prompt's tokens that it was believed to have cached.", kind: "number", cell: (one) => count(one.cached_tokens) },
        { title: "Running", help: "Its requests in flight.", kind: "number", cell: (one) => count(one.requests) },
        { title: "Backlog", help: "The tokens that it had to prefill before this request.", kind: "number", cell: (one) => count(one.backlog_tokens) },
        {
          title: "First token",
          help: "The estimated time to the first token there.",
          cell: ({ first_token_seconds: seconds, is_chosen }) => bar([[seconds / slowest, is_chosen ? "warm" : "cool"]], duration(seconds)),
        },
        {
          title: "Score",
          help: "What the policy minimises, or else why the replica was ruled out.",
          kind: "number",
          cell: ({ obstacle, score }) => (obstacle ? element("span", "muted", obstacle) : (score?.toFixed(3) ?? "–")),
        },
      ],
    });
    return [element("h3", "", `${count(decision.prompt_tokens)} tokens, by ${group.join(", ")}`), ...estimates];
  });
}
