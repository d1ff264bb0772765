// Lists, searches and shows the page's episodes. Their text only ever enters text nodes.
"use strict";

const MODELS = { base: "Base", sft: "Warm start", rl: "RL" };
const ROWS_AT_ONCE = 50;
const TASKS_AT_ONCE = 8;
const PICTURE_LABEL = /(\[picture [0-9a-f]+, \d+x\d+\])/;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const pictures = JSON.parse(byId("pictures").textContent);
const chunks = document.querySelectorAll("script.chunk");
const filters = byId("filters");
const byTask = new Map();
data.episodes.forEach((entry, index) => {
  entry.index = index;
  if (!byTask.has(entry.task)) byTask.set(entry.task, []);
  byTask.get(entry.task).push(entry);
});

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

/** Returns a text's pieces, with each picture that fitted the page in place of its label. */
function withPictures(text) {
  const toImage = (label) => Object.assign(new Image(), { src: pictures[label], alt: label, title: label });
  return text.split(PICTURE_LABEL).map((piece, at) => (at % 2 && pictures[piece] ? toImage(piece) : piece));
}

const short = (value) => String(Number(value.toPrecision(3)));
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sourceOf = (entry) => MODELS[entry.model] ?? `Iteration ${entry.iteration}`;
const causeTags = (entry) => entry.causes.map((key) => element("span", "tag lost", data.causes[key]));

function factsOf(entry) {
  const advantage = entry.advantage === null ? [] : [`advantage ${signed(entry.advantage)}`];
  return [counted(entry.turns, "turn"), `reward ${short(entry.reward)}`, ...advantage].join(" · ");
}

// Transcripts

const unpacked = [];

async function unpack(number) {
  const packed = atob(chunks[number].textContent);
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Returns an entry's whole episode, or nothing if the page had no room for it. */
async function episodeOf(entry) {
  const number = Math.floor(entry.index / data.chunkSize);
  if (number >= chunks.length) return undefined;
  return (await (unpacked[number] ??= unpack(number)))[entry.index % data.chunkSize];
}

function message(label, text, className = "", open = true) {
  const shown = element("details", `message ${className}`, element("summary", "", label), element("pre", "", ...withPictures(text)));
  return Object.assign(shown, { open });
}

function showTurn(turn, index) {
  const reward = Object.entries(turn.rewards).map(([name, value]) => `${name} reward ${short(value)}`);
  const facts = [
    `Turn ${index + 1}`,
    turn.reply_tokens !== null && counted(turn.reply_tokens, "token"),
    ...reward,
    turn.advantage !== null && `advantage ${signed(turn.advantage)}`,
  ];
  const fault = ["reply_limit", "max_tokens"].includes(turn.stop_reason) ? "Cut off" : !turn.valid && `Invalid. ${turn.invalid_reason}`;
  const calls = turn.calls.filter((call) => call.result !== null || call.failed);
  return element(
    "div",
    "turn",
    element("p", "muted", `${facts.filter(Boolean).join(" · ")} `, fault && element("span", "tag lost", fault)),
    ...turn.messages.map(([role, text]) => message(role, text, "", role !== "system")),
    turn.reply !== null && message("reply", turn.reply, "reply"),
    ...calls.map((call) => message(`${call.name || "tool"} ${call.failed ? "failed" : "returned"}`, call.result ?? "", call.failed ? "failed" : "")),
  );
}

const lacksPictures = (episode) =>
  JSON.stringify(episode ?? "").split(PICTURE_LABEL).some((piece, at) => at % 2 && !pictures[piece]);

async function showEpisode(entry) {
  const episode = await episodeOf(entry);
  const turns = episode?.turns ?? [];
  const note = !episode
    ? "This page had no room for the transcript. `trimtab episodes` shows it."
    : turns[0]?.reply === null && "The text was not stored, since tracking.episode_text is false.";
  return element(
    "article",
    "card",
    element("h3", "", `${sourceOf(entry)}: `, element("span", entry.result, entry.result)),
    element("p", "muted", `${factsOf(entry)} · ${entry.stop} `, ...causeTags(entry)),
    note && element("p", "muted", note),
    lacksPictures(episode) && element("p", "muted", "This page had no room for some pictures. `trimtab episodes --images FOLDER` saves them."),
    ...turns.map(showTurn),
    Boolean(episode?.ending) && message("ended with", episode.ending),
    episode?.error && message("error", episode.error, "failed"),
  );
}

/** Opens an episode beside the one that it differs from most: the other model's, or its group's. */
async function open(entry) {
  const wanted = { rl: "sft", sft: "rl", base: "rl", training: "training" }[entry.model];
  const gap = (other) => Math.abs(other.reward - entry.reward) + (other.result !== entry.result);
  const others = byTask
    .get(entry.task)
    .filter((other) => other !== entry && other.model === wanted && other.iteration === entry.iteration)
    .sort((a, b) => gap(b) - gap(a));
  const pair = [entry, ...others.slice(0, 1)];
  // Side by side, RL is on the right. In one column, the chosen episode comes first.
  if (entry.model === "rl" && !matchMedia("(max-width: 46rem)").matches) pair.reverse();
  byId("transcripts").replaceChildren(...(await Promise.all(pair.map(showEpisode))));
  byId("viewer-title").textContent = `Task ${entry.task}${entry.type === null ? "" : ` (${entry.type})`}`;
  byId("viewer").showModal();
  byId("viewer").scrollTop = 0;
}

// Lists

function row(entry, ...cells) {
  return Object.assign(element("button", "row", ...cells), { onclick: () => open(entry) });
}

const previewOf = (entry) => element("span", "preview", ...withPictures(entry.preview || entry.task));

/** Shows the first items, and a button for more, so that a long list costs no time. */
function appendRows(parent, items, toRow, count) {
  parent.append(...items.slice(0, count).map(toRow));
  if (items.length <= count) return;
  const more = element("button", "more", `Show more (${(items.length - count).toLocaleString("en")} left)`);
  more.onclick = () => {
    more.remove();
    appendRows(parent, items.slice(count), toRow, ROWS_AT_ONCE);
  };
  parent.append(more);
}

function changedTaskRow([task, before, after]) {
  const entry = byTask.get(task).find((each) => each.model === "rl" && each.result === (after > before ? "won" : "lost"));
  const rates = Math.abs(after - before) < 1 && `${percent(before)} → ${percent(after)} `;
  return row(entry, previewOf(entry), element("span", "tags muted", rates, ...causeTags(entry).slice(0, 1)));
}

function episodeRow(entry) {
  const type = entry.type !== null && element("span", "tag muted", entry.type);
  const source = filters.elements.model.value in MODELS ? "" : `${sourceOf(entry)} · `;
  return row(
    entry,
    element("b", entry.result, entry.result),
    previewOf(entry),
    element("span", "tags", ...causeTags(entry), type),
    element("span", "muted", source + factsOf(entry)),
  );
}

function searchTextOf(entry, episode) {
  const textsOf = (turn) => [...turn.messages.map(([, text]) => text), turn.reply, ...turn.calls.map((call) => call.result)];
  const said = (episode?.turns ?? []).flatMap(textsOf);
  return [entry.task, entry.type, episode?.error, ...said].join("\n").toLowerCase();
}

let latestUpdate = 0;

async function updateList() {
  const update = ++latestUpdate;
  const { search, model, result, cause, type, stop } = Object.fromEntries(new FormData(filters));
  let found = data.episodes.filter(
    (entry) =>
      (!model || entry.model === model) &&
      (!result || (entry.result === "won") === (result === "won")) &&
      (!cause || entry.causes.includes(cause)) &&
      (!type || entry.type === type) &&
      (!stop || entry.stop === stop),
  );
  const needle = search.trim().toLowerCase();
  if (needle) {
    byId("count").textContent = "Searching…";
    for (const entry of found) entry.text ??= searchTextOf(entry, await episodeOf(entry));
    if (update !== latestUpdate) return;
    found = found.filter((entry) => entry.text.includes(needle));
  }
  const missing = data.episodes.length - chunks.length * data.chunkSize;
  const note = needle && missing > 0 ? `. ${counted(missing, "transcript")} did not fit this page, and were not searched` : "";
  byId("count").textContent = counted(found.length, "episode") + note;
  byId("list").replaceChildren();
  appendRows(byId("list"), found, episodeRow, ROWS_AT_ONCE);
}

function addOptions(name, values, label = (value) => value) {
  const distinct = [...new Set(values)].filter((value) => value !== null);
  filters.elements[name].append(...distinct.map((value) => new Option(label(value), value)));
  filters.elements[name].hidden = !distinct.length;
}

addOptions("cause", Object.keys(data.causes), (key) => data.causes[key]);
addOptions("type", data.episodes.map((entry) => entry.type).sort());
addOptions("stop", data.episodes.map((entry) => entry.stop));
filters.oninput = updateList;
filters.onsubmit = (event) => event.preventDefault();
for (const link of document.querySelectorAll('main a[href="#episodes"]')) {
  link.onclick = () => {
    filters.reset();
    for (const [name, value] of Object.entries(link.dataset)) filters.elements[name].value = value;
    updateList();
  };
}
byId("viewer").onclick = (event) => {
  if (event.target === byId("viewer")) byId("viewer").close();
};
for (const name of ["fixed", "broke"]) appendRows(byId(name), data[name], changedTaskRow, TASKS_AT_ONCE);
updateList();
