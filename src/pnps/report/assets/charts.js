const CURVE_COLOURS = ["#d9722c", "#4f7fcf", "#2a9d78", "#c468a8", "#a38b14", "#7d8594"];
const getCurveColour = (index) => CURVE_COLOURS[index % CURVE_COLOURS.length];

const createSvgElement = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createLine = (x1, y1, x2, y2, className) => createSvgElement("line", { x1, y1, x2, y2, class: className });
const createLabel = (x, y, anchor, text, attributes = {}) => createSvgElement("text", { x, y, "text-anchor": anchor, ...attributes }, text);
const createLegendKey = (colour, text, className = "") => createElement("span", { class: `key ${className}`, style: `--key: ${colour}` }, text);

function computeTicks(min, max, maxCount) {
  const power = 10 ** Math.floor(Math.log10((max - min) / maxCount));
  const step = power * [1, 2, 5, 10].find((factor) => (max - min) / (factor * power) <= maxCount);
  const first = Math.ceil(min / step);
  return createRange(Math.floor(max / step) - first + 1).map((index) => (first + index) * step);
}

/** The axis does not move with the slider. Its first and last bins also count the extreme 0.1%. */
const [minScore, maxScore] = (() => {
  const extremes = [scores, calibrationScores].flatMap((sorted) => {
    const trimCount = Math.floor(sorted.length / 1000);
    return sorted.length ? [sorted[trimCount], sorted.at(-1 - trimCount)] : [];
  });
  const [min, max] = [Math.min, Math.max].map((reduce) => reduce(initialStop.threshold, ...extremes));
  const margin = (max - min) / 40 || 1;
  return [min - margin, max + margin];
})();

function computeHistogram(values, binCount, weight = 1) {
  const counts = new Array(binCount).fill(0);
  for (const value of values) {
    const bin = Math.floor((binCount * (value - minScore)) / (maxScore - minScore));
    counts[Math.max(0, Math.min(binCount - 1, bin))] += weight;
  }
  return counts;
}

/** Returns the [start, end] of each bar by status. An evaluation mirrors two histograms of equal area. */
function computeBars(binCount) {
  const isKnown = (row) => (evaluation ? setIndices[row] === 0 : !isFlagged(row));
  const [known, unknown] = [true, false].map((status) => {
    const values = scores.filter((_, row) => isKnown(row) === status);
    return computeHistogram(values, binCount, evaluation ? 1 / values.length : 1);
  });
  return {
    known: known.map((count) => [0, count]),
    unknown: unknown.map((count, bin) => (evaluation ? [0, -count] : [known[bin], known[bin] + count])),
  };
}

/** Returns the calibration histogram, scaled to match the run's below the threshold. */
function computeExpectedCounts(binCount) {
  const countAccepted = (values) => values.filter((score) => score <= state.stop.threshold).length;
  const weight = countAccepted(scores) / countAccepted(calibrationScores);
  if (evaluation || !state.stop.is_guaranteed || !(weight > 0)) return [];
  const counts = computeHistogram(calibrationScores, binCount, weight);
  return counts.map((count, bin) => ((counts[bin - 1] ?? 0) + 2 * count + (counts[bin + 1] ?? 0)) / 4);
}

function drawHistogram() {
  const { width, height } = getElement("histogram").getBoundingClientRect();
  const [top, bottom] = [22, height - 22];
  const binCount = Math.round(Math.max(16, Math.min(width / 8, 2 * Math.sqrt(scores.length))));
  const [bars, expected, binWidth] = [computeBars(binCount), computeExpectedCounts(binCount), width / binCount];
  const values = [...Object.values(bars).flat(2), ...expected];
  const [minCount, maxCount] = [Math.min(...values), Math.max(...values) || 1];
  const getX = (score) => (width * (score - minScore)) / (maxScore - minScore);
  const getY = (count) => top + ((maxCount - count) * (bottom - top)) / (maxCount - minCount);
  const formatBar = ([start, end], bin) => {
    const barHeight = Math.sign(end - start) * Math.max(1.5, Math.abs(getY(end) - getY(start)));
    return `M${bin * binWidth + 0.75} ${getY(start)}v${-barHeight}h${binWidth - 1.5}v${barHeight}Z`;
  };
  // Where classes have thresholds of their own, the line is the one for all classes together.
  const title = Object.keys(state.stop.class_rules).length ? "pooled threshold" : "threshold";
  const thresholdX = Math.max(0, Math.min(width, getX(state.stop.threshold)));
  const anchor = thresholdX < 75 ? "start" : thresholdX > width - 75 ? "end" : "middle";
  getElement("histogram").replaceChildren(
    ...Object.entries(bars).map(([status, spans]) => createSvgElement("path", { class: `bars ${status}`, d: spans.map(formatBar).join("") })),
    createSvgElement("polyline", { class: "expected", points: expected.map((count, bin) => `${(bin + 0.5) * binWidth},${getY(count)}`).join(" ") }),
    createLine(0, getY(0), width, getY(0), "axis"),
    ...computeTicks(minScore, maxScore, width / 60).map((tick) => createLabel(getX(tick), height - 5, "middle", +tick.toPrecision(8))),
    createLine(thresholdX, top - 4, thresholdX, bottom, "threshold"),
    createLabel(thresholdX, 12, anchor, `${title} ${state.stop.threshold.toFixed(2)}`, { class: "strong" }),
  );
  getElement("legend").replaceChildren(
    createLegendKey("var(--known-fill)", evaluation ? "known images" : "known"),
    createLegendKey("var(--unknown-fill)", evaluation ? "unknown images" : "unknown"),
    expected.length ? createLegendKey("var(--muted)", "expected of known classes", "line") : "",
  );
}

function drawRocCurves([known, ...unknown]) {
  const { width, height } = getElement("roc").getBoundingClientRect();
  const getX = (fraction) => 54 + fraction * (width - 70);
  const getY = (fraction) => 8 + (1 - fraction) * (height - 48);
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((fraction) => [
    createLine(getX(0), getY(fraction), getX(1), getY(fraction), "axis"),
    createLine(getX(fraction), getY(0), getX(fraction), getY(1), "axis"),
    createLabel(getX(0) - 6, getY(fraction) + 4, "end", formatRate(fraction)),
    createLabel(getX(fraction), getY(0) + 16, "middle", formatRate(fraction)),
  ]);
  const curves = evaluation.sets.flatMap(({ curve }, index) => {
    const points = curve.map(([x, y]) => `${getX(x)},${getY(y)}`).join(" ");
    const [cx, cy] = [getX(getFlaggedFraction(known)), getY(getFlaggedFraction(unknown[index]))];
    return [
      createSvgElement("polyline", { class: "curve", points, stroke: getCurveColour(index) }),
      createSvgElement("circle", { cx, cy, r: 5, fill: getCurveColour(index), stroke: "var(--card)", "stroke-width": 1.5 }),
    ];
  });
  getElement("roc").replaceChildren(
    ...grid,
    ...curves,
    createLabel(getX(0.5), height - 4, "middle", "known images flagged"),
    createLabel(-getY(0.5), 10, "middle", "unknown images flagged", { transform: "rotate(-90)" }),
  );
}
