// A place to drop a report or a quote, and have it explained.

import { base64, call } from "./api.js";
import { explanation } from "./checks.js";
import { card, errorLine, h, heading, nodes, reporting, simulatedBanner, soft } from "./dom.js";

const MAX_BYTES = 4 << 20;

export function evidence() {
  const [line, outcome] = [errorLine(), h("div", { class: "stack", "aria-live": "polite" })];
  const files = h("input", { type: "file", multiple: true, change: (event) => submit(event) });
  const [day, root] = [h("input", { type: "date", name: "at" }), h("input", { name: "root", autocomplete: "off" })];
  const submit = reporting(line, async () => {
    const chosen = [...files.files];
    outcome.replaceChildren();
    if (chosen.length === 0) throw new Error("Choose or drop at least one file.");
    if (chosen.reduce((total, file) => total + file.size, 0) > MAX_BYTES) throw new Error("Evidence is at most 4 MiB in all.");
    outcome.replaceChildren(soft("Checking…"));
    const parts = await Promise.all(chosen.map(async (file) => base64(new Uint8Array(await file.arrayBuffer()))));
    const request = { evidence: parts, at: day.value ? `${day.value}T12:00:00Z` : null, simulator_root: root.value.trim() || null };
    const explained = await call("evidence", request).finally(() => outcome.replaceChildren());
    const title = `${explained.accepted ? "Accepted" : "Refused"}: ${chosen.map((file) => file.name).join(", ")}`;
    const banner = explained.assurance === "simulated" && simulatedBanner("This evidence is from");
    outcome.replaceChildren(...nodes([banner, explanation(title, explained)]));
  });
  const handlers = {
    dragover: (event) => (event.preventDefault(), zone.classList.add("over")),
    dragleave: () => zone.classList.remove("over"),
    drop: (event) => (zone.classList.remove("over"), (files.files = event.dataTransfer.files), submit(event)),
  };
  const zone = h("label", { class: "drop", ...handlers }, "Drop an SEV-SNP report or a TDX quote here, with any certificates", files);
  const fields = [h("label", {}, "As of (now, if empty)", day), h("label", {}, "A simulator's root to trust, if any", root)];
  return [
    heading("Check evidence"),
    card(null, h("form", { submit }, zone, fields, h("button", { class: "primary" }, "Check")), line),
    outcome,
    soft("The verifier judges it by your appraisal policy, and stores nothing. It may ask the vendor for certificates."),
  ];
}
