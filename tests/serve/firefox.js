// Usage: node firefox.js EXECUTABLE URL TOKEN FILE...
// Uploads the files to the server's page at 320 px, and prints the page's state as JSON.
// Puppeteer is used because Playwright cannot drive an unpatched Firefox release.
import puppeteer from "puppeteer-core";

const [executablePath, url, token, ...paths] = process.argv.slice(2);
const browser = await puppeteer.launch({ browser: "firefox", executablePath, timeout: 120_000 });
try {
  const [page, errors] = [await browser.newPage(), []];
  page.on("pageerror", (error) => errors.push(error.message));
  await page.setViewport({ width: 320, height: 740 });
  await page.goto(url);
  await page.type("#token", token);
  await page.click("button");
  await page.waitForSelector("#drop-zone", { visible: true });
  await (await page.$("#file-input")).uploadFile(...paths);
  await page.waitForSelector(".result:last-child .badge");
  const state = await page.evaluate(() => {
    const getTexts = (selector) => Array.from(document.querySelectorAll(selector), (element) => element.textContent);
    const { scrollWidth } = document.documentElement;
    return { names: getTexts("h3"), badges: getTexts(".badge"), reasons: getTexts(".reason"), scrollWidth };
  });
  console.log(JSON.stringify({ ...state, errors }));
} finally {
  await browser.close();
}
