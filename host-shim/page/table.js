// A table that explains its columns, and whose rows can be sorted and chosen.

/** @import { Content } from "./dom.js" */
import { definitions, element, note, withAttributes } from "./dom.js";

/** Beyond so many rows, a browser would spend the second between updates on drawing them. */
const MAX_ROWS = 256;

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {string} help
 * @property {(row: Row) => Content} cell
 * @property {"number" | "text"} [kind] Text wraps, and numbers stand on the right.
 * @property {(row: Row) => number | string} [order] Lets the reader sort by the column.
 * @property {(rows: Row[]) => string} [total]
 */

/**
 * @template Row
 * @typedef {object} Table
 * @property {string} name
 * @property {Column<Row>[]} columns
 * @property {(row: Row) => string} key Tells a row from the others, from one update to the next.
 * @property {string} whenEmpty
 * @property {[string, string][]} [words] The meanings of the words in its cells.
 * @property {(row: Row) => boolean} [isChosen]
 * @property {boolean} [isChoosable] Makes the first cell a button, and gives the row `data-choice`.
 */

/**
 * The column that the reader has sorted each table by.
 * @type {Map<string, { title: string, sign: number }>}
 */
const sorting = new Map();
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * Takes a click on the page, and returns whether it has sorted a table.
 * @param {Element} target
 */
export function sortOnClick(target) {
  const { table: name, title, sign } = /** @type {HTMLElement | null} */ (target.closest("[data-sign]"))?.dataset ?? {};
  if (name && title) {
    sorting.set(name, { title, sign: Number(sign) });
  }
  return Boolean(name);
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {Table<Row>} table
 * @returns {Content[]}
 */
export function table(rows, { name, columns, key, whenEmpty, words = [], isChosen, isChoosable }) {
  if (rows.length === 0) {
    return [note(whenEmpty)];
  }
  const line = (/** @type {(column: Column<Row>, index: number) => Content} */ content) => {
    const cells = columns.map((column, index) => element("td", column.kind ?? "", content(column, index)));
    return element("tr", "", ...cells.map((cell, index) => withAttributes(cell, { "data-title": columns[index].title })));
  };
  const lines = sorted(rows, name, columns)
    .slice(0, MAX_ROWS)
    .map((row) => {
      const made = line(({ cell }, index) => (isChoosable && index === 0 ? element("button", "", cell(row)) : cell(row)));
      made.classList.toggle("chosen", isChosen?.(row) ?? false);
      return withAttributes(made, { "data-key": key(row), "data-choice": isChoosable ? key(row) : undefined });
    });
  const parts = [element("thead", "", element("tr", "", ...columns.map((column) => heading(name, column)))), element("tbody", "", ...lines)];
  if (columns.some(({ total }) => total)) {
    parts.push(element("tfoot", "", line(({ total }) => total?.(rows) ?? "")));
  }
  const scroller = element("div", "scroll", element("table", "", ...parts));
  const rest = rows.length - lines.length;
  const help = definitions([...columns.map(({ title, help }) => /** @type {[string, string]} */ ([title, help])), ...words]);
  return [
    withAttributes(scroller, { role: "region", "aria-label": name, tabindex: "0" }),
    ...(rest > 0 ? [note(`And ${rest} more.`)] : []),
    element("details", "", element("summary", "", "What these mean"), help),
  ];
}

/**
 * @template Row
 * @param {string} name
 * @param {Column<Row>} column
 */
function heading(name, { title, help, kind, order }) {
  const current = sorting.get(name)?.title === title ? sorting.get(name)?.sign : undefined;
  const next = current ? -current : kind === "number" ? -1 : 1;
  const button = withAttributes(element("button", "", title), { "data-table": name, "data-title": title, "data-sign": `${next}` });
  const direction = current === undefined ? undefined : current > 0 ? "ascending" : "descending";
  return withAttributes(element("th", kind ?? "", order ? button : title), { scope: "col", title: help, "aria-sort": direction });
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {string} name
 * @param {Column<Row>[]} columns
 */
function sorted(rows, name, columns) {
  const { title, sign = 1 } = sorting.get(name) ?? {};
  const order = columns.find((column) => column.title === title)?.order;
  if (!order) {
    return rows;
  }
  return rows.toSorted((one, other) => {
    const [a, b] = [order(one), order(other)];
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : COLLATOR.compare(`${a}`, `${b}`));
  });
}
