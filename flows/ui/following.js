// `FollowingPages` adds this script to Prefect's UI, so that a run's page keeps up with the run.
(() => {
  const TICK_MS = 5000;
  const OUTGROWN = 4; // times the length that the run had when its graph was drawn
  const VIEWER_LINK = 'a[href^="/runs-viewer/"]';
  const BEING_EDITED = "[role$=dialog], [role=menu], input:focus";
  let drawn = null; // the run, as it was when its page opened
  let before = null; // the run, a tick ago
  let ticksUntouched = 0;

  // An artifact's card is a link itself, and would take the click from a link inside it.
  addEventListener("click", (event) => event.target.closest?.(VIEWER_LINK) && event.stopPropagation(), true);
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = `${VIEWER_LINK} {text-decoration: underline}`;
  for (const kind of ["pointerdown", "pointermove", "keydown", "wheel"]) {
    addEventListener(kind, () => (ticksUntouched = 0), { capture: true, passive: true });
  }

  async function ask(path, body) {
    const login = `Basic ${localStorage.getItem("prefect-password")}`;
    const headers = { Authorization: login, "Content-Type": "application/json" };
    const reply = await fetch(`/api/${path}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
    if (!reply.ok) throw new Error(reply.statusText);
    return reply.json();
  }

  // The graph keeps the time scale that it began with, and asks for no more once the run has ended, though the last
  // tasks are recorded a moment later. Only a new page draws it anew.
  async function graphIsStale(id) {
    const run = await ask(`flow_runs/${id}`);
    const ended = { flow_run_id: { any_: [id] }, state: { type: { any_: ["COMPLETED", "FAILED", "CANCELLED"] } } };
    run.ending = run.end_time && `${run.end_time} ${await ask("task_runs/count", { task_runs: ended })}`;
    const hasSettled = run.ending === before?.ending;
    before = run;
    if (drawn?.id !== id) drawn = run;
    if (run.ending) return hasSettled && run.ending !== drawn.ending;
    return run.estimated_run_time > OUTGROWN * Math.max(drawn.estimated_run_time, 5);
  }

  async function follow() {
    const id = location.pathname.match(/\/flow-run\/([0-9a-f-]{36})/)?.[1];
    if (!id) drawn = null;
    if (document.hidden || !(id || location.pathname.includes("/artifacts/"))) return;
    // The UI asks for a run's artifacts and its count of tasks only when the user comes back to the browser's tab.
    dispatchEvent(new Event("visibilitychange"));
    const isStale = id && (await graphIsStale(id).catch(() => false));
    const isInUse = ++ticksUntouched < 3 || scrollY > 0 || document.querySelector(BEING_EDITED);
    if (isStale && !isInUse) location.reload();
  }

  follow();
  setInterval(follow, TICK_MS);
})();
