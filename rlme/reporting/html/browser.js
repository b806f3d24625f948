// Browses the samples. Their text reaches the page only as text nodes.
"use strict";
const PAGE = 20;
const byId = (id) => document.getElementById(id);
const parsed = new Map();
let shown = [];

function currentRun() {
  const index = byId("run").selectedIndex;
  if (!parsed.has(index)) parsed.set(index, JSON.parse(document.querySelectorAll("script.samples")[index].textContent));
  return parsed.get(index);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter((child) => child !== "")); // a string becomes a text node
  return made;
}

function replyElement(reply) {
  const verdict = reply.correct === null ? "" : reply.correct >= 0.5 ? "right" : "wrong";
  const figures = { reward: reply.reward, advantage: reply.advantage, answer: reply.extracted, ...reply.parts };
  const facts = [
    verdict,
    reply.finish_reason === "length" ? "cut off" : "",
    reply.parts && reply.reward === null ? "the reward failed" : "",
    ...Object.entries(figures).filter(([, value]) => value !== null).map(([name, value]) => `${name} ${value}`),
  ];
  const spans = facts.filter(Boolean).map((fact) => element("span", "", fact));
  return element("div", `reply ${verdict}`, element("pre", "", reply.text), element("div", "facts", ...spans));
}

function groupElement(group) {
  const prompt = element("div", "prompt", element("div", "facts", `Step ${group.step}`), element("pre", "", group.prompt));
  return element("article", "group", prompt, ...group.replies.map(replyElement));
}

function showMore() {
  const list = byId("groups");
  list.append(...shown.slice(list.children.length, list.children.length + PAGE).map(groupElement));
  byId("more").hidden = list.children.length >= shown.length;
}

function describe(run, view, isByStep) {
  const count = (groups) => groups.reduce((sum, group) => sum + group.replies.length, 0).toLocaleString("en");
  const [held, total] = [count(run.views[view]), run.totals[view].toLocaleString("en")];
  if (view === "disputed" && !run.has_labels) return "The training rows have no labels. See the held-out replies.";
  const among = view === "disputed" ? "disagreements, the largest first" : "replies";
  const rest = held === total ? "" : ` The rest are in ${view === "held_out" ? "eval_" : ""}rollouts.jsonl.`;
  return `${isByStep ? "At this step" : "Found"}: ${count(shown)}. This view holds ${held} of ${total} ${among}.${rest}`;
}

function update(isNewView) {
  const [run, view, sought] = [currentRun(), byId("view").value, byId("find").value.toLowerCase()];
  const steps = [...new Set(run.views[view].map((group) => group.step))];
  const isByStep = ["steps", "held_out"].includes(view) && !sought && steps.length > 0;
  if (isNewView) Object.assign(byId("step"), { max: steps.length - 1, value: steps.length - 1 });
  const step = steps[byId("step").valueAsNumber];
  const holds = (text) => text.toLowerCase().includes(sought);
  shown = run.views[view].filter((group) =>
    isByStep ? group.step === step : holds(group.prompt) || group.replies.some((reply) => holds(reply.text)),
  );
  byId("stepper").hidden = !isByStep;
  byId("step-number").textContent = step;
  byId("count").textContent = describe(run, view, isByStep);
  byId("groups").replaceChildren();
  showMore();
}

for (const id of ["run", "view"]) byId(id).addEventListener("change", () => update(true));
for (const id of ["step", "find"]) byId(id).addEventListener("input", () => update(false));
byId("more").addEventListener("click", showMore);
update(true);
