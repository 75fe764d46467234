// The chat page. A model's text only ever becomes text nodes, so no markup in it can act.

const $ = (id) => document.getElementById(id);

// The tab keeps the chat and the key across a reload, and forgets both when it closes.
const state = { key: "", model: "", turns: [], ...JSON.parse(sessionStorage.getItem("lookup")) };
let answering = null; // The AbortController of the answer under way.

function save() {
  try {
    sessionStorage.setItem("lookup", JSON.stringify(state));
  } catch {
    $("error").textContent = "This chat is too long for the browser to keep across a reload.";
  }
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// One turn on the page. A turn's pieces are those of the API's `sources`.
class Shown {
  constructor(turn) {
    this.turn = turn;
    this.reasoning = element("div", "reasoning");
    this.content = element("div", "content");
    this.figures = element("p", "figures", turn.figures ?? "");
    this.fold = element("details", "", element("summary", "", "Reasoning"), this.reasoning);
    this.fold.hidden = true;
    this.root = element("article", turn.role, this.fold, this.content, this.figures);
    turn.pieces.forEach((piece) => this.show(piece));
    $("chat").append(this.root);
  }

  show({ type, text, source }) {
    const node = source ? element("mark", "", text) : text;
    if (source) node.title = `Drafted from: ${source}`;
    if (type === "reasoning") this.fold.hidden = false;
    (type === "reasoning" ? this.reasoning : this.content).append(node);
  }

  add(piece) {
    this.turn.pieces.push(piece);
    this.show(piece);
  }

  say(text) {
    this.figures.textContent = this.turn.figures = text;
  }
}

// The view follows new text only while the reader is at the end. Measuring the page is slow, so
// that happens once for each frame, however many tokens came.
let follows = true;
let frame = 0;

function follow() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => follows && $("scroller").scrollTo(0, $("scroller").scrollHeight));
}

async function call(path, options = {}) {
  const headers = state.key ? { Authorization: `Bearer ${state.key}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    $("login").hidden = false;
    $("key").focus();
  }
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: `status ${response.status}` }));
    throw new Error(error.message ?? error);
  }
  return response;
}

function fail(error) {
  const cause = error instanceof TypeError ? "the server cannot be reached" : error.message;
  $("error").textContent = `Error: ${cause}.`;
}

async function listModels() {
  try {
    const { models } = await (await call("api/tags")).json();
    const writes = ({ capabilities }) => !["embedding", "rerank"].includes(capabilities[0]);
    const names = models.filter(writes).map((model) => model.name);
    $("model").replaceChildren(...names.map((name) => new Option(name, name)));
    if (names.includes(state.model)) $("model").value = state.model;
    $("login").hidden = true;
    $("error").textContent = names.length ? "" : "No model here writes text.";
  } catch (error) {
    fail(error);
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function messageOf({ role, pieces }) {
  const joined = (type) => pieces.filter((it) => it.type === type).map((it) => it.text).join("");
  const reasoning = joined("reasoning");
  return { role, content: joined("content"), ...(reasoning && { reasoning_content: reasoning }) };
}

function figuresOf({ model, timings, choices }) {
  const { predicted_per_second: speed, estimated_speedup: gain } = timings;
  const plain = gain ? `, and about ${(speed / gain).toFixed(1)} plain (${gain.toFixed(1)}×)` : "";
  return [
    `${speed.toFixed(1)} tokens/s${plain}`,
    `${timings.draft_n_accepted} of ${timings.predicted_n} tokens drafted`,
    ...(choices[0].finish_reason === "length" ? ["cut at the limit"] : []),
    model,
  ].join(" · ");
}

async function ask(text) {
  const model = $("model").value;
  const turns = state.turns;
  turns.push({ role: "user", pieces: [{ type: "content", text }] });
  const request = { model, messages: turns.map(messageOf), stream: true, return_sources: true };
  turns.push({ role: "assistant", pieces: [] });
  const [question, answer] = turns.slice(-2).map((turn) => new Shown(turn));
  answer.say("Waiting for the model…");
  follows = true;
  follow();
  setAnswering(new AbortController());
  try {
    const options = { method: "POST", body: JSON.stringify(request), signal: answering.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) {
      for (const piece of chunk.choices[0].delta.sources ?? []) answer.add(piece);
      if (chunk.timings) answer.say(figuresOf(chunk));
      else if (answer.turn.pieces.length) answer.say("");
      follow();
    }
  } catch (error) {
    if (error.name !== "AbortError") fail(error);
    answer.say(`Stopped · ${model}`);
    // A message that got no answer goes back into the field, unless a new chat has begun.
    if (!answer.turn.pieces.length && turns === state.turns) {
      turns.length -= 2;
      question.root.remove();
      answer.root.remove();
      $("text").value ||= text;
    }
  } finally {
    setAnswering(null);
    save();
  }
}

function setAnswering(controller) {
  answering = controller;
  $("send").textContent = controller ? "Stop" : "Send";
  $("chat").ariaBusy = String(Boolean(controller)); // A screen reader waits for the whole answer.
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("text").value;
  if (answering) {
    answering.abort();
  } else if (text.trim()) {
    $("text").value = $("error").textContent = "";
    ask(text);
  }
});

$("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) $("ask").requestSubmit();
});

$("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  state.key = $("key").value.trim();
  $("key").value = "";
  save();
  await listModels();
  if ($("login").hidden) $("text").focus();
});

$("model").addEventListener("change", () => {
  state.model = $("model").value;
  save();
});

$("reset").addEventListener("click", () => {
  answering?.abort();
  state.turns = [];
  $("chat").replaceChildren();
  $("error").textContent = "";
  $("text").focus();
  save();
});

let lastTop = 0;
$("scroller").addEventListener("scroll", ({ target: view }) => {
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 48;
  follows = isAtEnd || (follows && view.scrollTop >= lastTop);
  lastTop = view.scrollTop;
});

addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
addEventListener("pagehide", save);

// A reload may have come before any of the last answer did.
if (state.turns.at(-1)?.pieces.length === 0) {
  $("text").value = messageOf(state.turns.splice(-2)[0]).content;
}
state.turns.forEach((turn) => new Shown(turn));
follow();
listModels();
