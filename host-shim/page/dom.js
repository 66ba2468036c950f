// Elements and figures. Every string becomes a text node, as names come from clients and sources.

/** @typedef {Node | string} Content */

/**
 * @param {string} tag
 * @param {string} className
 * @param {Content[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) {
    made.className = className;
  }
  made.append(...children);
  return made;
}

/**
 * @template {Element} Made
 * @param {Made} made
 * @param {Record<string, string | undefined>} attributes
 */
export function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) {
      made.setAttribute(name, value);
    }
  }
  return made;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * Gives an element this content. What is already there stays, and so do focus, selection and scrolling.
 * @param {string} id
 * @param {Content[]} content
 */
export function draw(id, ...content) {
  patchChildren(byId(id), element("div", "", ...content));
}

/**
 * The same for a section that is shown only while it has content.
 * @param {string} id
 * @param {Content[]} content
 */
export function drawSection(id, content) {
  /** @type {HTMLElement} */ (byId(id).closest("section")).hidden = content.length === 0;
  draw(id, ...content);
}

/**
 * Children are matched by `data-key`, or else by their kind and order.
 * @param {Node} parent
 */
function byKey(parent) {
  /** @type {Map<string, number>} */
  const seen = new Map();
  return new Map(
    Array.from(parent.childNodes, (child) => {
      const key = `${child.nodeName} ${child instanceof HTMLElement ? child.dataset.key : ""}`;
      seen.set(key, (seen.get(key) ?? 0) + 1);
      return [`${key} ${seen.get(key)}`, child];
    }),
  );
}

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function patchChildren(shown, wanted) {
  const [before, after] = [byKey(shown), byKey(wanted)];
  before.forEach((child, key) => after.has(key) || child.remove());
  const inUse = [document.activeElement, getSelection()?.anchorNode ?? null];
  let next = shown.firstChild;
  for (const [key, child] of after) {
    const kept = before.get(key);
    // Moving a node takes its focus and selection, so the others move around it.
    while (next && next !== kept && kept && inUse.some((node) => kept.contains(node))) {
      const inTheWay = next;
      next = next.nextSibling;
      inTheWay.remove();
    }
    if (kept && kept === next) {
      next = kept.nextSibling;
    } else {
      shown.insertBefore(kept ?? child, next);
    }
    if (kept && !kept.isEqualNode(child)) {
      patch(kept, child);
    }
  }
}

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function patch(shown, wanted) {
  if (!(shown instanceof Element && wanted instanceof Element)) {
    shown.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) {
      continue;
    } else if (value === null) {
      shown.removeAttribute(name);
    } else if (name === "style") {
      // The page's security policy forbids setting the attribute itself.
      /** @type {HTMLElement} */ (shown).style.cssText = value;
    } else {
      shown.setAttribute(name, value);
    }
  }
  patchChildren(shown, wanted);
}

/**
 * Shares of one whole, drawn over each other, and a caption.
 * @param {[share: number, className: string][]} layers
 * @param {string} caption
 */
export function bar(layers, caption) {
  const fills = layers.map(([share, className]) => {
    const fill = element("span", className);
    fill.style.width = percent(Math.min(share, 1));
    return fill;
  });
  return element("span", "", element("span", "bar", ...fills), caption);
}

/**
 * @param {string} word
 * @param {string} mood
 * @param {string} [meaning]
 */
export const badge = (word, mood, meaning) => withAttributes(element("span", `badge ${mood}`, word), { title: meaning });

/** @param {string} text */
export const note = (text) => element("p", "muted", text);

/** @param {[term: string, description: string][]} entries */
export const definitions = (entries) =>
  element("dl", "", ...entries.flatMap(([term, description]) => [element("dt", "", term), element("dd", "", description)]));

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export const count = (value) => COMPACT.format(value);

/** @param {number} share */
export const percent = (share) => `${Math.round(100 * (share || 0))}%`;

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) {
    return "–";
  } else if (seconds < 1) {
    return `${Math.round(1000 * seconds)} ms`;
  } else if (seconds < 120) {
    return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  }
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** @param {number} unixSeconds */
export const clock = (unixSeconds) => new Date(1000 * unixSeconds).toLocaleTimeString("en-GB");

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);
