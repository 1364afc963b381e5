// Fetches the page again each second, and puts in what has changed. The server has escaped it all.
const INTERVAL_MS = 1000;
const TIMEOUT_MS = 10000;
let shown = document.querySelector("main").innerHTML;

async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const next = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  if (next.innerHTML === shown) return;
  shown = next.innerHTML;
  const opened = [...document.querySelectorAll("details[open]")].map((details) => details.id);
  document.querySelector("main").replaceWith(next);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
}

async function updateForever() {
  if (!document.hidden) {
    document.getElementById("offline").hidden = await update().then(() => true, () => false);
  }
  setTimeout(updateForever, INTERVAL_MS);
}

setTimeout(updateForever, INTERVAL_MS);
