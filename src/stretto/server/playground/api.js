// Calls the server. Paths are relative, so the page also works under a proxy's prefix.

import { askForKey, authorization } from "./key.js";

export class ApiError extends Error {
  /** `status` is 0 if the server gave none. */
  constructor(message, status = 0, param = null) {
    super(message);
    Object.assign(this, { status, param });
  }
}

export const isAbort = (error) => error.name === "AbortError";
export const cutOff = () => new ApiError("The connection to the server was lost.");

/** A GET, or with a `body` (an object or a form) a POST. One that `isQuiet` never asks for a key. */
export async function call(path, { body, signal, isQuiet = false } = {}) {
  const request = { signal, method: body ? "POST" : "GET", body, headers: {} };
  if (body && !(body instanceof FormData)) {
    request.body = JSON.stringify(body);
    request.headers["Content-Type"] = "application/json";
  }
  for (;;) {
    Object.assign(request.headers, authorization());
    const response = await fetch(path, request).catch((error) => {
      throw isAbort(error) ? error : new ApiError("The server does not answer. Is it running?");
    });
    if (response.ok) return response;
    const error = await refusal(response);
    if (response.status !== 401 || isQuiet || !(await askForKey())) throw error;
  }
}

export const callForJson = async (path, options) => (await call(path, options)).json();

async function refusal(response) {
  const { status, statusText } = response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's may not be JSON
  const message = error?.message ?? `The server answered ${status} ${statusText}.`;
  return new ApiError(message, status, error?.param);
}

/** Yields what a stream holds, as it arrives. */
export async function* pieces(stream) {
  const reader = stream.getReader();
  try {
    for (;;) {
      const { value, done } = await reader.read();
      if (done) return;
      yield value;
    }
  } catch (error) {
    throw isAbort(error) ? error : cutOff();
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Yields each whole line of a response, which may end in CR, LF or both. */
async function* lines(response) {
  let unfinished = "";
  let followsReturn = false;
  for await (const text of pieces(response.body.pipeThrough(new TextDecoderStream()))) {
    const cut = (followsReturn ? text.replace(/^\n/, "") : text).split(/\r\n|\r|\n/);
    followsReturn = text.endsWith("\r");
    cut[0] = unfinished + cut[0];
    unfinished = cut.pop();
    yield* cut;
  }
}

/** Yields the data of each server-sent event, and throws one that is an error. */
export async function* events(response) {
  let text = "";
  for await (const line of lines(response)) {
    if (line.startsWith("data:")) text += `${line.slice("data:".length)}\n`;
    if (line) continue;
    const data = text.trimStart().startsWith("{") ? JSON.parse(text) : null;
    text = "";
    if (data?.error) throw new ApiError(data.error.message, 0, data.error.param);
    if (data) yield data;
  }
}
