// The page asks the server for itself again, and replaces each `data-live` part that has changed.

import { discardChart, drawCharts } from "./charts.js";

const POLL_MS = 2000;
const NEAR_THE_TOP = 200; // pixels
const UNITS = { day: 86400, hour: 3600, minute: 60, second: 1 };
const connection = document.getElementById("connection");
const served = new Map(liveParts(document).map((part) => [part.id, part.innerHTML]));
const waiting = new Map(); // the newer parts that would have disturbed the reader
let state = document.body.dataset;
let attempt = 0; // the server reads for longer at each

function liveParts(page) {
  return [...page.querySelectorAll("[data-live]")];
}

async function fetchNews() {
  if ("partial" in state) attempt += 1;
  const headers = { "If-None-Match": state.version, "Rota-Attempt": attempt };
  const response = await fetch(location.href, { headers, cache: "no-store" });
  if (response.status === 304) return;
  if (response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const news = page.body.dataset;
  if (!news.page) throw new Error(`it answered with status ${response.status}`);
  if (news.page === "problem" && state.page !== "problem") {
    throw new Error(page.querySelector("[role=alert]").textContent);
  }
  if (news.page !== state.page) return location.reload();
  state = news;
  for (const part of liveParts(page)) waiting.set(part.id, part);
}

// A list that grows at its top would move under the reader, and a replaced part loses its selection.
function isBeingRead(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  return isSelected || (part.dataset.live === "at the top" && scrollY > NEAR_THE_TOP);
}

function showNews() {
  for (const [id, newer] of waiting) {
    const part = document.getElementById(id);
    if (isBeingRead(part)) continue;
    waiting.delete(id);
    if (served.get(id) === newer.innerHTML) continue;
    served.set(id, newer.innerHTML);
    replace(part, newer);
  }
  document.body.toggleAttribute("data-partial", "partial" in state);
  showAges();
  drawCharts();
}

// What the reader has ticked, opened, scrolled or zoomed stays so.
function replace(part, newer) {
  const before = [...part.querySelectorAll("[id]")].map((old) => [old, old.scrollLeft]);
  part.replaceChildren(...newer.childNodes);
  for (const [old, scrollLeft] of before) {
    const fresh = document.getElementById(old.id);
    if (old.dataset.chart && !fresh) discardChart(old);
    if (!fresh) continue;
    if (old.dataset.chart) {
      old.dataset.chart = fresh.dataset.chart;
      fresh.replaceWith(old);
    } else if (old.matches("details")) {
      fresh.open = old.open;
    } else if (old.matches("input")) {
      fresh.checked = old.checked;
    } else {
      fresh.scrollLeft = scrollLeft;
    }
  }
}

function showAges() {
  for (const time of document.querySelectorAll("time[data-seconds]")) {
    const age = Math.max(Date.now() / 1000 - time.dataset.seconds, 1);
    const [unit, seconds] = Object.entries(UNITS).find(([, length]) => age >= length);
    time.textContent = new Intl.RelativeTimeFormat("en").format(-Math.floor(age / seconds), unit);
  }
}

async function follow() {
  try {
    if (!document.hidden) await fetchNews();
    connection.hidden = true;
  } catch (error) {
    connection.textContent = `This page may be out of date: ${error.message}`;
    connection.hidden = false;
  }
  showNews();
  askAgain();
}

function askAgain() {
  const hasMoreToRead = "partial" in state && connection.hidden && !document.hidden;
  setTimeout(follow, hasMoreToRead ? 0 : POLL_MS);
}

// A phone has no pointer to show a token's `title` with.
document.addEventListener("click", ({ target }) => {
  if (target.matches(".tokens [title]")) document.getElementById("token").textContent = target.title;
});

showAges();
drawCharts();
askAgain();
