// Both sizes fill whole grid rows, at every column count in report.css.
const FIRST_PAGE_SIZE = 20;
const PAGE_SIZE = 100;

const createButton = (text, onclick, attributes = {}) => createElement("button", { class: "link", onclick, ...attributes }, text);
const createCell = (className, ...children) => createElement("td", { class: className }, ...children);
const createThumbnail = (url, alt, placeholder) =>
  url ? createElement("img", { src: url, alt }) : createElement("span", { class: "placeholder" }, placeholder);

function createNeighbourList(trainingRows) {
  const figures = trainingRows.map((trainingRow) => {
    const { url, path, label } = data.training_previews[trainingRow];
    return createElement("figure", { title: path }, createThumbnail(url, path, "no file"), createElement("figcaption", {}, label));
  });
  return createElement("section", {}, createElement("h3", {}, "Nearest training images"), createElement("div", { class: "neighbours" }, figures));
}

function openViewer(row) {
  const [result, preview, viewer] = [getResult(row), data.previews[row], getElement("viewer")];
  const truth = evaluation ? [["Truth", setIndices[row] ? `unknown (${result.set})` : (result.truth ?? "known")]] : [];
  const prefix = result.unknown === isFlagged(row, initialStop) ? "" : `At a false-alarm rate of ${formatRate(data.rate)}: `;
  const reason = preview ? prefix + preview.reason : "The report has no preview of this image. pnps explain gives its reason.";
  viewer.replaceChildren(
    createElement(
      "div",
      { class: "stack" },
      createElement("div", { class: "heading" }, createStatusBadge(result.unknown), createButton("Close", () => viewer.close())),
      Boolean(preview) && createThumbnail(preview.url, ""),
      createElement("code", {}, getDisplayName(row)),
      createElement("p", { class: "reason" }, reason),
      preview?.neighbours.length > 0 && createNeighbourList(preview.neighbours),
      createFieldList(result, truth),
    ),
  );
  viewer.showModal();
}

function createTile(row, caption = getClassName(row), badge = scores[row].toFixed(2), stop = state.stop) {
  const name = getDisplayName(row);
  return createElement(
    "button",
    { class: "tile", title: name, onclick: () => openViewer(row) },
    createThumbnail(data.previews[row]?.url, name, name.split(/[/\\]/).at(-1)),
    createElement("b", { class: isFlagged(row, stop) ? "unknown" : "known" }, badge),
    createElement("span", { class: "truncated muted" }, caption),
  );
}

/** Appends the first `firstPageSize` of `rows` to `container`, and returns a button that appends more. */
function createPaginator(container, rows, firstPageSize, createItem) {
  const button = createButton("", () => {
    // The button may now be hidden, so the focus moves to the first new item.
    const [item] = appendPage(PAGE_SIZE);
    const target = item.querySelector("button") ?? item;
    if (target.tabIndex < 0) target.tabIndex = -1;
    target.focus();
  });
  function appendPage(size) {
    const start = container.childElementCount;
    const items = Array.from(rows.slice(start, start + size), (row) => createItem(row));
    container.append(...items);
    button.hidden = start + size >= rows.length;
    button.textContent = `Show more (${formatInteger(start + size)} of ${formatInteger(rows.length)} shown)`;
    return items;
  }
  appendPage(firstPageSize);
  return button;
}

function createTileCard(title, note, rows, firstPageSize, createItem = createTile) {
  const tiles = createElement("div", { class: "tiles" });
  const heading = createElement("div", { class: "heading" }, createElement("h3", {}, title), createElement("p", { class: "muted small" }, note));
  return createElement("section", { class: "card" }, heading, tiles, createPaginator(tiles, rows, firstPageSize, createItem));
}

function createTableRow(row) {
  const result = getResult(row);
  const [, directory, name] = getDisplayName(row).match(/^(.*[/\\])?(.*)$/s);
  return createElement(
    "tr",
    {},
    createCell("thumbnail wide", row in data.previews && createThumbnail(data.previews[row].url, "")),
    createCell("", createButton([createElement("span", { class: "muted wide" }, directory ?? ""), name], () => openViewer(row))),
    createCell("label", result.label),
    createCell("", createStatusBadge(result.unknown)),
    createCell("number wide", formatPercent(result.confidence)),
    createCell("number wide", result.p_value === null ? "" : formatSignificant(result.p_value)),
    createCell("number", result.ood_score.toFixed(2)),
  );
}

function createTableCard(title, rows) {
  const columns = { Image: "wide", Path: "", Class: "", Result: "", Confidence: "number wide", "p-value": "number wide", Score: "number" };
  const header = createElement("tr", {}, Object.entries(columns).map(([name, className]) => createElement("th", { class: className }, name)));
  const body = createElement("tbody");
  const table = createElement("table", {}, createElement("thead", {}, header), body);
  return createElement("section", { class: "card" }, createElement("h3", {}, title), table, createPaginator(body, rows, PAGE_SIZE, createTableRow));
}

function drawImages(rows, view) {
  const isTile = (row) => view === "grid" && row in data.previews;
  const [tileRows, tableRows] = [rows.filter(isTile), rows.filter((row) => !isTile(row))];
  const cards = [
    tileRows.length && createTileCard(formatCount(tileRows.length, "image"), "highest score first", tileRows, PAGE_SIZE),
    tableRows.length && createTableCard(formatCount(tableRows.length, "image") + (view === "grid" ? " without a thumbnail" : ""), tableRows),
    !rows.length && createElement("p", { class: "card muted" }, "No image matches at this rate."),
  ];
  getElement("images").replaceChildren(...cards.filter(Boolean));
}

function drawUnreadableFiles() {
  const [details, body] = [getElement("unreadable"), createElement("tbody")];
  const createItem = (row) => createElement("tr", {}, createCell("", getDisplayName(row)), createCell("muted", getError(row)));
  details.append(createElement("table", {}, body), createPaginator(body, unreadableRows, PAGE_SIZE, createItem));
  details.firstChild.textContent = formatCount(unreadableRows.length, "unreadable file");
  details.hidden = !unreadableRows.length;
}
