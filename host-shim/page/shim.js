// Calls to the admin address, with the admin token if the reader has entered one.

/** @import { Glossary } from "./api.js" */

const TIMEOUT_MS = 5000;
const TOKEN_KEY = "warmpath-admin-token";

/** The shim has refused a call, for the reason in `message`. */
export class Denied extends Error {
  /**
   * @param {string} message
   * @param {boolean} wantsToken
   */
  constructor(message, wantsToken) {
    super(message);
    this.wantsToken = wantsToken;
  }
}

/**
 * Only this tab keeps the token, and only until it is closed.
 * @param {string} token
 */
export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim());

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/**
 * @template Reply
 * @param {string} path
 * @returns {Promise<Reply>}
 */
export async function read(path) {
  // `fetch` throws on a header that is not Latin-1, and such a token is wrong anyway.
  const token = sessionStorage.getItem(TOKEN_KEY)?.replace(/[^ -~]/g, "?");
  const headers = token ? { authorization: `Bearer ${token}` } : undefined;
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if ([401, 403].includes(response.status)) {
    throw new Denied((await response.json()).error.message, response.status === 401);
  } else if (!response.ok) {
    throw new Error(`${path} answers ${response.status}`);
  }
  return response.json();
}

/** @type {Glossary | undefined} */
let glossary;

export async function loadGlossary() {
  glossary ??= await read("page/glossary.json");
}

/**
 * What a pick's reason, a wait's cause or a replica's state means.
 * @param {string} word
 */
export const meaning = (word) => glossary?.words[word] ?? "";

/**
 * Why a request with this outcome and reason was not answered.
 * @param {string} outcome
 * @param {string} reason
 */
export function meaningOfError(outcome, reason) {
  if (reason.startsWith("status_")) {
    return `A replica, or Envoy, answered ${reason.slice("status_".length)}.`;
  }
  const clause = meaning(reason).replace(/^./, (first) => first.toUpperCase());
  return outcome === "refused" ? (glossary?.refusals[reason] ?? "") : `${clause}.`;
}

/**
 * @param {string[]} words
 * @returns {[string, string][]}
 */
export const meanings = (words) => [...new Set(words)].sort().map((word) => [word, meaning(word)]);
