const getRadioValue = (name) => document.querySelector(`[name=${name}]:checked`).value;
const countBySet = () => countRows(setIndices, setNames.length);

function drawHeadline([first, ...unknown]) {
  const { rate, is_guaranteed } = state.stop;
  const sumField = (field) => (evaluation ? unknown : [first]).reduce((sum, set) => sum + set[field], 0);
  const text = evaluation
    ? `${formatCount(sumField("total"), "unknown image")} flagged`
    : `${formatCount(first.total, "image")} ${first.flagged === 1 ? "is" : "are"} unknown`;
  getElement("headline").replaceChildren(createElement("span", { class: "unknown" }, formatInteger(sumField("flagged"))), ` of ${text}`);
  let summary = `If all were of known classes, a false-alarm rate of ${formatRate(rate)} would flag about ${formatInteger(rate * first.total)}.`;
  if (!is_guaranteed) summary = "The threshold is an estimate, with no guaranteed false-alarm rate.";
  if (evaluation) summary = `With false alarms on ${formatInteger(first.flagged)} of ${formatCount(first.total, "known image")}.`;
  getElement("summary").textContent = summary + (unreadableRows.length ? ` Unreadable: ${formatCount(unreadableRows.length, "file")}.` : "");
}

function drawNotices() {
  const { rate, drift_limit, is_guaranteed, required_group_count } = state.stop;
  // As in `DriftMonitor`, a class with a higher false-alarm rate of its own is tested at the common rate.
  const flagCount = readableRows.filter((row) => setIndices[row] === 0 && isFlagged(row) && getPValue(row) <= rate).length;
  getElement("drift").hidden = drift_limit === null || flagCount <= drift_limit;
  getElement("drift-counts").textContent = `False alarms explain at most ${formatInteger(drift_limit)} of the ${formatInteger(flagCount)} flagged.`;
  getElement("unguaranteed").hidden = is_guaranteed;
  getElement("unguaranteed").textContent =
    `${formatRate(rate)} is not guaranteed: it requires ${formatCount(required_group_count, "calibration image")} from separate groups, and the ` +
    `detector has ${formatInteger(data.group_count)}${getElement("rate").disabled ? ", so the rate has no effect" : ""}. Run pnps calibrate on more known images.`;
}

function getRowsOfSelectedSet() {
  const { value } = getElement("set");
  return value === "" ? readableRows : readableRows.filter((row) => setIndices[row] === Number(value));
}

function drawClasses() {
  const { selectedClasses } = state;
  const counts = countRows(labels, data.classes.length, getRowsOfSelectedSet()).filter(({ total, index }) => total || selectedClasses.has(index));
  const maxTotal = Math.max(1, ...counts.map(({ total }) => total));
  const createClassButton = ({ index, flagged, total }) => {
    const toggleClass = ({ currentTarget }) => {
      if (!selectedClasses.delete(index)) selectedClasses.add(index);
      currentTarget.setAttribute("aria-pressed", selectedClasses.has(index));
      drawSelection();
    };
    return createElement(
      "button",
      { "aria-pressed": selectedClasses.has(index), onclick: toggleClass },
      createElement("span", { class: "truncated", title: data.classes[index] }, data.classes[index]),
      createElement("span", { class: "meter", style: `width: ${(100 * total) / maxTotal}%` }, createElement("span", { style: `width: ${(100 * flagged) / total}%` })),
      createElement("span", { class: "number" }, formatInteger(flagged), createElement("span", { class: "muted" }, ` / ${formatInteger(total)}`)),
    );
  };
  getElement("classes").replaceChildren(...counts.sort((a, b) => b.flagged - a.flagged || b.total - a.total).map(createClassButton));
}

function drawSelection() {
  const [status, query, { selectedClasses }] = [getRadioValue("status"), getElement("search").value.toLowerCase(), state];
  const matchesFilters = (row) => (!selectedClasses.size || selectedClasses.has(labels[row])) && (!query || getPath(row).toLowerCase().includes(query));
  const rows = getRowsOfSelectedSet().filter((row) => (status === "all" || isFlagged(row) === (status === "unknown")) && matchesFilters(row));
  const includesUnreadable = status === "all" && getElement("set").value === "";
  state.selectedRows = [...rows, ...(includesUnreadable ? unreadableRows.filter(matchesFilters) : [])];
  getElement("all-classes").hidden = !selectedClasses.size;
  getElement("download").textContent = `Download ${formatCount(state.selectedRows.length, "row")}`;
  getElement("download").disabled = !state.selectedRows.length;
  drawImages(rows, getRadioValue("view"));
}

/** Only the charts depend on the width, so a resize leaves every expanded list as it is. */
function drawCharts() {
  drawHistogram();
  if (evaluation) drawRocCurves(countBySet());
}

function drawPage() {
  state.stop = data.stops[getElement("rate").value];
  getElement("rate-text").textContent = formatRate(state.stop.rate);
  getElement("rate").setAttribute("aria-valuetext", formatRate(state.stop.rate));
  const setCounts = countBySet();
  const drawFunctions = [drawHeadline, drawNotices, drawCharts, drawClasses, drawSelection];
  if (evaluation) drawFunctions.push(drawMetrics, drawFalseAlarms, drawErrors);
  for (const drawPart of drawFunctions) drawPart(setCounts);
}

getElement("rate").value = data.stops.indexOf(initialStop);
getElement("rate").disabled = data.stops.every((stop) => stop.threshold === initialStop.threshold && !stop.is_guaranteed);
getElement("set").append(...setNames.map((name, value) => createElement("option", { value }, name)));
for (const id of ["rate", "set"]) getElement(id).addEventListener("input", drawPage);
for (const input of document.querySelectorAll(".toolbar input")) input.addEventListener("input", drawSelection);
getElement("download").addEventListener("click", () => downloadCsv("selection.csv", state.selectedRows.map(getResult)));
getElement("all-classes").addEventListener("click", () => {
  state.selectedClasses.clear();
  drawPage();
  getElement("classes").firstChild?.focus();
});
getElement("viewer").addEventListener("click", ({ target }) => target === getElement("viewer") && target.close());
addEventListener("resize", drawCharts);

document.querySelector("main").hidden = false;
drawUnreadableFiles();
if (clusters.length) drawClusters();
drawPage();
