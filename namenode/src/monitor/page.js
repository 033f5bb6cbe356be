// Keeps the page current, and says so when it cannot.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 5000;

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    // Someone who is copying a name keeps their selection.
    if (getSelection().isCollapsed) replace(page.querySelector("main"));
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
  setTimeout(refresh, REFRESH_MS);
}

// A table that was scrolled sideways stays so.
function replace(main) {
  const tables = () => [...document.querySelectorAll(".scroll")];
  const section = (table) => table.closest("section").id;
  const offsets = new Map(tables().map((table) => [section(table), table.scrollLeft]));
  document.querySelector("main").replaceWith(main);
  for (const table of tables()) table.scrollLeft = offsets.get(section(table)) ?? 0;
}

setTimeout(refresh, REFRESH_MS);
