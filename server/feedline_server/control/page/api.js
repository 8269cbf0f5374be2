// Reads from the control plane. Paths are relative, because a proxy may serve the page under a prefix.

import { token } from "./token.js";

/** A call that failed. `status` is 0 if no answer came. */
export class CallError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** Whether the same call may succeed later: all but the refusals of what was asked for. */
  get mayPass() {
    return this.status !== 413 && this.status !== 422;
  }
}

export const pipelinePath = (name) => `v1/pipelines/${encodeURIComponent(name)}`;

/** The JSON at `path`. Parameters that are empty are left out. */
export async function get(path, parameters, signal) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== "")).toString();
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  let answer, text;
  try {
    answer = await fetch(query ? `${path}?${query}` : path, { headers, signal, cache: "no-store" });
    text = await answer.text();
  } catch {
    throw new CallError(0, "The control plane does not answer.");
  }
  const body = parsed(text);
  if (answer.ok && body) return body;
  const foreign = `The control plane does not answer: something else did, with HTTP ${answer.status}.`;
  throw new CallError(answer.status, typeof body?.detail === "string" ? body.detail : foreign);
}

function parsed(text) {
  // A seed may have more digits than a JavaScript number holds.
  const exactSeed = (key, value, context) => (key === "seed" && value > 2 ** 53 ? (context?.source ?? value) : value);
  try {
    return JSON.parse(text, exactSeed);
  } catch {
    return null;
  }
}
