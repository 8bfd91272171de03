const getFlaggedFraction = ({ flagged, total }) => flagged / total;

function drawMetrics([known, ...unknown]) {
  const suffix = unknown.length > 1 ? ", mean" : "";
  const metrics = [
    [`Unknown images flagged${suffix}`, formatPercent(unknown.reduce((sum, set) => sum + getFlaggedFraction(set), 0) / unknown.length)],
    ["False alarms", formatPercent(getFlaggedFraction(known))],
    [`AUROC${suffix}`, formatDecimal(evaluation.mean.auroc)],
    evaluation.accuracy !== null && ["Accuracy", formatPercent(evaluation.accuracy / 100)],
  ];
  const createCard = ([name, value]) => createElement("div", { class: "card" }, createElement("dt", {}, name), createElement("dd", {}, value));
  const createSetRow = (set, index) =>
    createElement(
      "tr",
      {},
      createCell("", createLegendKey(getCurveColour(index), set.name)),
      createCell("number wide", formatInteger(unknown[index].total)),
      createCell("number", formatPercent(getFlaggedFraction(unknown[index]))),
      createCell("number", formatDecimal(set.auroc)),
      createCell("number wide", formatDecimal(set.aupr)),
      createCell("number", formatDecimal(set.fpr95)),
    );
  getElement("metrics").replaceChildren(...metrics.filter(Boolean).map(createCard));
  getElement("sets").replaceChildren(...evaluation.sets.map(createSetRow));
}

function drawFalseAlarms() {
  const entries = countRows(truths, data.classes.length, readableRows.filter((row) => truths[row] >= 0))
    .filter(({ flagged }) => flagged)
    .sort((a, b) => getFlaggedFraction(b) - getFlaggedFraction(a))
    .slice(0, 8)
    .map(({ index, flagged, total }) => `${data.classes[index]} (${formatInteger(flagged)} of ${formatInteger(total)})`);
  getElement("false-alarms").textContent = entries.length ? `Most false alarms: ${entries.join(", ")}.` : "";
}

function drawErrors() {
  const getTruth = (row) => data.classes[truths[row]] ?? "known";
  const createCard = (rows, noun, suffix, note, createItem) =>
    rows.length > 0 && createTileCard(`${formatCount(rows.length, noun)} ${suffix}`, note, rows, FIRST_PAGE_SIZE, createItem);
  const createMisclassifiedTile = (row) =>
    populateElement(createTile(row, getClassName(row), `${Math.round(100 * confidences[row])}%`), {}, [
      createElement("span", { class: "truncated" }, `is ${getTruth(row)}`),
    ]);
  const falseNegatives = readableRows.filter((row) => setIndices[row] > 0 && !isFlagged(row)).reverse();
  const falseAlarms = readableRows.filter((row) => setIndices[row] === 0 && isFlagged(row));
  const misclassified = readableRows.filter((row) => truths[row] >= 0 && truths[row] !== labels[row]).sort((a, b) => confidences[b] - confidences[a]);
  const cards = [
    createCard(falseNegatives, "unknown image", "not flagged", "lowest score first, with the predicted class"),
    createCard(falseAlarms, "known image", "flagged", "highest score first, with the true class", (row) => createTile(row, getTruth(row))),
    createCard(misclassified, "known image", "misclassified", "highest confidence first", createMisclassifiedTile),
  ].filter(Boolean);
  getElement("errors").replaceChildren(...(cards.length ? cards : [createElement("p", { class: "card muted" }, "None at this rate.")]));
}
