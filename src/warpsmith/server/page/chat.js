
// The conversation, its settings, and the stream from /v1/chat/completions.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

// Settings outlive the tab. The conversation and the key outlive only a reload.
let turns = JSON.parse(sessionStorage.turns ?? "[]");
let running = null; // the AbortController of the answer under way

// ---- Showing

// Adds a turn to the page, and returns the function that brings it up to date.
function showTurn(turn) {
  const article = ui.turns.appendChild(element("article", { className: turn.role }));
  if (turn.role === "user") {
    article.textContent = turn.content;
    return null;
  }
  const summary = element("summary");
  const reasoning = new Text();
  const details = element("details", {}, [summary, element("div", { className: "reasoning" }, [reasoning])]);
  const answer = element("div", { className: "answer" });
  const figures = element("span", { className: "figures" });
  const retry = element("button", { type: "button", className: "retry", onclick: answerAgain }, ["Retry"]);
  article.append(details, answer, element("footer", {}, [figures, copyButton(() => turn.content), retry]));

  const update = (isRunning) => {
    article.classList.toggle("running", isRunning);
    article.ariaBusy = isRunning;
    details.hidden = !turn.reasoning.trim();
    summary.textContent = isRunning && !turn.content ? "Reasoning…" : "Reasoning";
    reasoning.appendData(turn.reasoning.slice(reasoning.length));
    renderMarkdown(answer, turn.content);
    figures.textContent = isRunning && !turn.tokens ? "Reading the prompt…" : figuresOf(turn);
  };
  update(false);
  return update;
}

function figuresOf({ tokens, seconds, wait, note }) {
  return [
    `${tokens} token${tokens === 1 ? "" : "s"}`,
    seconds >= 0.05 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
    wait && `${wait.toFixed(2)} s to the first`,
    note,
  ]
    .filter(Boolean)
    .join(" · ");
}

function showConversation() {
  ui.turns.replaceChildren();
  turns.forEach(showTurn);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

// Runs `change`, and keeps the end in view unless the reader has scrolled away from it.
function following(change) {
  const { scroller } = ui;
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 30;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showProblem(text) {
  ui.problem.textContent = text;
  ui.problem.hidden = !text;
}

function showSettings(open) {
  ui.settings.hidden = !open;
  ui.toggle.ariaExpanded = open;
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
}

function setMessage(text) {
  ui.message.value = text;
  fitMessage();
}

function fitMessage() {
  ui.message.style.height = "auto";
  ui.message.style.height = `${ui.message.scrollHeight + 2}px`;
}

// ---- Asking the server. Paths are relative, so that a proxy may put it under a prefix.

async function request(path, options = {}) {
  const key = ui.key.value.trim();
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    ui.key.focus();
    throw new Error(key ? "The server refuses this API key." : "This server needs an API key: see Settings.");
  }
  const { error } = await response.json().catch(() => ({}));
  const advice = error?.code === "context_length_exceeded" ? ". Shorten the message, or start a new chat." : "";
  throw new Error((error?.message ?? `The server answered with status ${response.status}.`) + advice);
}

function explained(error) {
  return error instanceof TypeError ? `The server cannot be reached: ${error.message}` : error.message;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer had ended.");
}

function bodyFor(conversation) {
  const { system, ...options } = Object.fromEntries([...new FormData(ui.settings)].filter(([, text]) => text.trim()));
  for (const name in options) if (ui.settings[name].type === "number") options[name] = Number(options[name]);
  const messages = conversation.map(({ role, content, reasoning }) => ({ role, content, reasoning }));
  if (system) messages.unshift({ role: "system", content: system });
  return JSON.stringify({ ...options, messages, stream: true, stream_options: { include_usage: true } });
}

// Fills `turn` from the stream. Until the usage comes with the last chunk, each piece of text counts as a token.
async function receive(turn, body, signal, onChange) {
  const start = performance.now() / 1000;
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const { choices, usage } of chunksOf(response)) {
    const { delta = {}, finish_reason } = choices[0] ?? {};
    if (delta.content || delta.reasoning_content) {
      turn.content += delta.content ?? "";
      turn.reasoning += delta.reasoning_content ?? "";
      turn.tokens++;
      turn.wait ??= performance.now() / 1000 - start;
    }
    turn.seconds = performance.now() / 1000 - start - turn.wait;
    if (usage) turn.tokens = usage.completion_tokens;
    if (finish_reason === "length") turn.note = "cut short by the token limit or the context";
    onChange();
  }
}

// Answers a conversation that ends with the user's turn. Returns false, with all as it was, if nothing came.
async function answer(conversation) {
  const before = turns;
  const turn = { role: "assistant", content: "", reasoning: "", tokens: 0 };
  turns = [...conversation];
  showProblem("");
  showConversation();
  turns.push(turn);
  const update = showTurn(turn);
  update(true);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;

  // A model can write many tokens in one frame of the display, so they are drawn together.
  let frame = 0;
  const draw = (isRunning) => {
    frame = 0;
    following(() => update(isRunning));
  };
  const drawSoon = () => (frame ||= requestAnimationFrame(() => draw(true)));
  setRunning(new AbortController());
  try {
    await receive(turn, bodyFor(conversation), running.signal, drawSoon);
  } catch (error) {
    turn.note = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) showProblem(explained(error));
  }
  cancelAnimationFrame(frame);
  draw(false);
  setRunning(null);
  if (!turns.includes(turn)) return true; // a new chat has begun
  if (!turn.tokens) {
    turns = before;
    showConversation();
  }
  sessionStorage.turns = JSON.stringify(turns);
  return turn.tokens > 0;
}

function canAsk() {
  if (!ui.settings.checkValidity()) showSettings(true);
  return !running && ui.settings.reportValidity();
}

function answerAgain() {
  if (canAsk()) answer(turns.slice(0, -1));
}

async function showModel() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    ui.model.textContent = model.id;
    ui.model.title = `A context of ${model.max_model_len.toLocaleString("en")} tokens`;
    showProblem("");
  } catch (error) {
    showProblem(explained(error));
  }
}

// ---- Events

ui.composer.onsubmit = async (event) => {
  event.preventDefault();
  const content = ui.message.value;
  if (!content.trim() || !canAsk()) return;
  setMessage("");
  ui.message.focus();
  if (!(await answer([...turns, { role: "user", content }]))) {
    setMessage([content, ui.message.value].filter(Boolean).join("\n\n"));
  }
};
ui.message.oninput = fitMessage;
ui.message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    ui.composer.requestSubmit();
  }
};
ui.stop.onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
ui.clear.onclick = () => {
  running?.abort();
  turns = [];
  sessionStorage.removeItem("turns");
  showProblem("");
  showConversation();
  ui.message.focus();
};
ui.toggle.onclick = () => showSettings(ui.settings.hidden);
ui.settings.oninput = () => {
  localStorage.settings = JSON.stringify(Object.fromEntries(new FormData(ui.settings)));
  sessionStorage.apiKey = ui.key.value;
};
ui.key.onchange = showModel;

const saved = JSON.parse(localStorage.settings ?? "{}");
for (const field of ui.settings.querySelectorAll("[name]")) field.value = saved[field.name] ?? "";
ui.key.value = sessionStorage.apiKey ?? "";
showConversation();
showModel();
