// The token stays in memory: in no URL, cookie or storage.
let headers = {};
// Requests are sequential, so that a hundred dropped files cannot fill the server's queue.
let queue = Promise.resolve();

const CONNECTION_ERROR = "The server did not respond. Check that it is running.";

async function signIn(event) {
  event.preventDefault();
  const token = getElement("token").value.trim();
  const showError = (message) => getElement("sign-in-error").replaceChildren(message);
  if (!/^[!-~]+$/.test(token)) return showError("The token is wrong.");
  headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(".", { headers, cache: "no-store" }).catch(() => null);
  if (!response?.ok) return showError(response?.status === 401 ? "The token is wrong." : CONNECTION_ERROR);
  const summary = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("summary");
  getElement("summary").textContent = summary.textContent;
  showError("");
  setSignedIn(true);
}

function setSignedIn(isSignedIn) {
  getElement("sign-in").hidden = isSignedIn;
  getElement("drop-zone").hidden = !isSignedIn;
}

async function requestRow(file) {
  // A failed read of the file would otherwise look like a network error.
  const isReadable = await file.slice(0, 1).arrayBuffer().catch(() => false);
  if (!isReadable) return { error: "The browser cannot read this file." };
  const body = new FormData();
  body.append("files", file);
  const url = "predict?return_anomaly_maps=true&return_reasons=true";
  const response = await fetch(url, { method: "POST", headers, body }).catch(() => null);
  if (!response) return { error: CONNECTION_ERROR };
  if (response.status === 401) setSignedIn(false);
  const content = await response.json().catch(() => ({}));
  return content[0] ?? { error: content.detail ?? `The server responded with status ${response.status}.` };
}

function addCard(name, parent) {
  const title = createElement("div", { class: "title" }, createElement("h3", {}, name));
  const message = createElement("p", { class: "message muted" }, "Scoring…");
  const card = createElement("article", { class: "card result" }, title, message);
  parent.append(card);
  return card;
}

function showFailure(card, error) {
  card.classList.add("failed");
  card.querySelector(".title").append(createElement("span", { class: "badge error" }, "not scored"));
  card.querySelector(".message").replaceChildren(error);
}

function showRow(card, file, row) {
  if (row.error) return showFailure(card, row.error);
  const hasOverlay = row.unknown && Boolean(row.anomaly_overlay);
  const image = createElement("img", {
    src: row.anomaly_overlay ?? URL.createObjectURL(file),
    alt: hasOverlay ? "The image, with anomalous regions in yellow to red" : "",
    loading: "lazy",
    onload: () => URL.revokeObjectURL(image.src),
    // The server reads formats that the browser cannot display.
    onerror: () => image.remove(),
  });
  const reason = row.reason ? [createElement("p", { class: "reason" }, row.reason)] : [];
  const preview = createElement("div", { class: "preview" }, image);
  card.classList.toggle("has-overlay", hasOverlay);
  card.querySelector(".title").append(createStatusBadge(row.unknown));
  card.querySelector(".message").replaceWith(preview, createFieldList(row), ...reason);
}

/** Adds a card for each { name, file } or { name, error } above the earlier cards. */
function submitItems(items) {
  const fragment = new DocumentFragment();
  for (const { name, file, error } of items) {
    const card = addCard(name, fragment);
    if (error) showFailure(card, error);
    else queue = queue.then(async () => showRow(card, file, await requestRow(file)));
  }
  getElement("results").prepend(fragment);
}

const submitFiles = (files) => submitItems(Array.from(files, (file) => ({ name: file.name, file })));

/** Returns the items below a file system entry, by name. Hidden files are skipped, as in `pnps score`. */
async function listItems(entry) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ name, file: await new Promise((resolve, reject) => entry.file(resolve, reject)) }];
    const [reader, children] = [entry.createReader(), []];
    // Each call returns at most 100 entries.
    const readBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    for (let batch = await readBatch(); batch.length; batch = await readBatch()) children.push(...batch);
    const visibleChildren = children.filter((child) => !child.name.startsWith("."));
    visibleChildren.sort((a, b) => a.name.localeCompare(b.name));
    return (await Promise.all(visibleChildren.map(listItems))).flat();
  } catch {
    return [{ name, error: "The browser cannot read this path." }];
  }
}

async function submitDrop({ items }) {
  // The browser invalidates `items` at the first await.
  const listings = Array.from(items, async (item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    if (!entry?.isDirectory) return file ? [{ name: file.name, file }] : [];
    const listing = await listItems(entry);
    return listing.length ? listing : [{ name: entry.name, error: "The directory has no files." }];
  });
  submitItems((await Promise.all(listings)).flat());
}

getElement("sign-in").addEventListener("submit", signIn);
getElement("file-input").addEventListener("change", ({ target }) => {
  submitFiles(target.files);
  target.value = "";
});
addEventListener("paste", (event) => submitFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    getElement("drop-zone").classList.toggle("active", type === "dragover");
    if (type === "drop") submitDrop(event.dataTransfer);
  });
}
