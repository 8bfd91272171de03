// Usage: node firefox.js EXECUTABLE URL
// Edits the report's first cluster at 320 px, and prints the download and the page's state as JSON.
import puppeteer from "puppeteer-core";

const [executablePath, url] = process.argv.slice(2);
const browser = await puppeteer.launch({ browser: "firefox", executablePath, timeout: 120_000 });
try {
  const [page, errors] = [await browser.newPage(), []];
  page.on("pageerror", (error) => errors.push(error.message));
  await page.setViewport({ width: 320, height: 740 });
  await page.goto(url);
  await page.waitForSelector(".cluster");
  await page.$eval(".name", (input) => input.select());
  await page.type(".name", "lemon");
  await page.click(".selectable input");
  await page.click(".tile");
  const state = await page.evaluate(async () => {
    const { promise, resolve } = Promise.withResolvers();
    URL.createObjectURL = (blob) => {
      resolve(blob.text());
      return "#";
    };
    HTMLAnchorElement.prototype.click = () => {}; // The file must not reach the download directory.
    document.getElementById("download-labels").click();
    const { scrollWidth } = document.documentElement;
    return { csv: await promise, reason: document.querySelector(".reason").textContent, scrollWidth };
  });
  console.log(JSON.stringify({ ...state, errors }));
} finally {
  await browser.close();
}
