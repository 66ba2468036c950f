// The pool's last ten minutes.

/** @import { OutcomeStep, Step } from "./api.js" */
import { count, duration, element, percent, sum, withAttributes } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const SIZE = 100;
/** Room above and below for a line's width. */
const MARGIN = 8;
const SHORTEST_SPAN_SECONDS = 60;
/** Each point is the mean of so many steps, or a quiet pool's lines would be noise. */
const SMOOTHING_STEPS = 5;

/**
 * A figure that is one sum over another.
 * @template Sample
 * @typedef {object} Series
 * @property {string} name
 * @property {string} colour
 * @property {(step: Sample) => [number, number]} ratio
 * @property {number} [steps]
 */

/**
 * @param {Step[]} history
 * @param {OutcomeStep[]} outcomes
 */
export function charts(history, outcomes) {
  /** @type {(name: string, colour: string, ...others: string[]) => Series<OutcomeStep>} */
  const rate = (name, colour, ...others) => ({
    name,
    colour,
    ratio: ({ counts, seconds }) => [sum(counts.filter(({ outcome }) => [name, ...others].includes(outcome)).map((one) => one.count)), seconds],
  });
  /** @type {Series<Step>[]} */
  const splits = history.some((step) => step.splits > 0)
    ? [{ name: "split a second", colour: "good", ratio: (step) => [step.splits, step.seconds] }]
    : [];
  /** @type {Series<Step>[]} */
  const unstreamed = history.some((step) => step.whole_reply.count > 0)
    ? [{ name: "unstreamed", colour: "good", ratio: ({ whole_reply: it }) => [it.seconds, it.count] }]
    : [];
  return [
    chart("Requests a second", count, outcomes, [rate("answered", "good"), rate("failed", "bad"), rate("refused", "wary", "declined")]),
    chart("Mean latency", duration, history, [
      { name: "first token", colour: "warm", ratio: ({ observed_first_token: it }) => [it.seconds, it.count] },
      { name: "predicted", colour: "cool", ratio: ({ predicted_first_token: it }) => [it.seconds, it.count] },
      ...unstreamed,
    ]),
    chart("Open requests", count, history, [
      { name: "running", colour: "warm", ratio: (step) => [step.running, 1], steps: 1 },
      { name: "waiting", colour: "cool", ratio: (step) => [step.queued, 1], steps: 1 },
      ...splits,
    ]),
    chart(
      "Cache hit rate",
      percent,
      history,
      [
        { name: "observed", colour: "warm", ratio: ({ observed_cache: it }) => [it.cached_tokens, it.queried_tokens] },
        { name: "predicted", colour: "cool", ratio: ({ predicted_cache: it }) => [it.cached_tokens, it.queried_tokens] },
      ],
      1,
    ),
  ];
}

/**
 * One series alone, small enough for a table's cell.
 * @template {{ at: number }} Sample
 * @param {Sample[]} steps
 * @param {Series<Sample>} series
 */
export function sparkline(steps, series) {
  const line = values(steps, series);
  return plot(steps, [[line, series.colour]], Math.max(...line.filter(Number.isFinite)), [0]);
}

/**
 * @template {{ at: number }} Sample
 * @param {string} title
 * @param {(value: number) => string} format
 * @param {Sample[]} steps
 * @param {Series<Sample>[]} series
 * @param {number} [top]
 */
function chart(title, format, steps, series, top) {
  const lines = series.map((one) => values(steps, one));
  const ceiling = top ?? roundUp(Math.max(0, ...lines.flat().filter(Number.isFinite)));
  const legend = series.map(({ name, colour }, index) => {
    const latest = lines[index].at(-1) ?? NaN;
    return element("span", "muted", element("b", colour, Number.isFinite(latest) ? format(latest) : "–"), name);
  });
  const svg = plot(steps, lines.map((line, index) => [line, series[index].colour]), ceiling, [0, 0.5, 1]);
  return element(
    "section",
    "",
    element("h2", "", title),
    element("p", "legend", ...legend),
    element("div", "plot", svg, element("small", "", format(ceiling))),
    element("div", "axis", element("span", "", `${duration(span(steps))} ago`), element("span", "", "latest")),
  );
}

/** @param {{ at: number }[]} steps */
const span = (steps) => Math.max((steps.at(-1)?.at ?? 0) - (steps[0]?.at ?? 0), SHORTEST_SPAN_SECONDS);

/**
 * @param {{ at: number }[]} steps
 * @param {[values: number[], colour: string][]} lines
 * @param {number} ceiling
 * @param {number[]} grid The heights of the grid's lines, as shares.
 */
function plot(steps, lines, ceiling, grid) {
  const end = steps.at(-1)?.at ?? 0;
  const across = steps.map((step) => SIZE * (1 - (end - step.at) / span(steps)));
  const height = (/** @type {number} */ share) => SIZE - MARGIN - (SIZE - 2 * MARGIN) * share;
  const path = (/** @type {string[]} */ moves, /** @type {string} */ colour) =>
    withAttributes(document.createElementNS(SVG, "path"), { d: moves.join(""), class: colour });
  const drawn = lines.map(([line, colour]) => {
    // A gap lifts the pen, and `h0` leaves a dot where a point stands alone.
    const move = (/** @type {number} */ value, /** @type {number} */ at) =>
      Number.isFinite(value) ? `${Number.isFinite(line[at - 1]) ? "L" : "M"}${across[at]} ${height(value / ceiling)}h0` : "";
    return path(line.map(move), colour);
  });
  const svg = document.createElementNS(SVG, "svg");
  svg.append(path(grid.map((share) => `M0 ${height(share)}H${SIZE}`), "grid"), ...drawn.reverse());
  return withAttributes(svg, { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" });
}

/**
 * @template Sample
 * @param {Sample[]} history
 * @param {Series<Sample>} series
 */
function values(history, { ratio, steps = SMOOTHING_STEPS }) {
  const pairs = history.map(ratio);
  return pairs.map((_, at) => {
    const window = pairs.slice(Math.max(at + 1 - steps, 0), at + 1);
    return sum(window.map((pair) => pair[0])) / sum(window.map((pair) => pair[1]));
  });
}

/** @param {number} value */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value || 1));
  return magnitude * ([1, 2, 3, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}
