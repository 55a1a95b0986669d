// The agents of agents.py, from the stock JS packages.
import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { Command, END, MessagesAnnotation, START, StateGraph, interrupt } from "@langchain/langgraph";
import { ToolNode, createReactAgent, toolsCondition } from "@langchain/langgraph/prebuilt";
import { StateBackend, createDeepAgent, createSummarizationMiddleware } from "deepagents";
import * as lc from "langchain";
import { z } from "zod";

let turn;

class Failure extends Error {
  name = "ValueError";
}

const text = (message) => message.text.trim();
const view = (message) => [message.type, text(message), (message.tool_calls ?? []).map((c) => [c.id, c.name, c.args])];

class Model extends BaseChatModel {
  constructor(always) {
    super({});
    this.always = always;
  }
  _llmType() {
    return "scripted";
  }
  bindTools() {
    return this;
  }
  async _generate(messages) {
    // deepagents asks the agent's own model for its summaries.
    let reply = text(messages[0]).startsWith("You are a conversation") ? "the summary" : this.always;
    if (!reply) {
      turn.seen.push(messages.filter(({ type }) => type !== "system").map(view));
      if (text(messages[0]).includes("Prefers euros")) turn.ran.push(["remembered", {}]);
      reply = turn.replies.shift();
    }
    if (!reply) throw new Failure("the model failed");
    const fields = reply.map ? { content: "", tool_calls: reply.map(([id, name, args]) => ({ id, name, args, type: "tool_call" })) } : reply;
    return { generations: [{ text: "", message: new AIMessage(fields) }] };
  }
}

const recorded = (name, fields, body) =>
  tool(
    async (args, config) => {
      const result = await body(args, config);
      turn.ran.push([name, args]);
      return result;
    },
    { name, description: name, schema: z.object(fields) },
  );

const pay = recorded("pay", { amount_eur: z.number() }, ({ amount_eur }) => `paid ${amount_eur}`);
const ask = recorded("ask", { question: z.string() }, ({ question }) => `answer: ${interrupt(question)}`);
const dump = recorded("dump", {}, () => "a line of the report\n".repeat(5000));
const consult = recorded("consult", {}, async () => text((await lookalike("model").compile().invoke({ messages: ["go"] })).messages.at(-1)));
const TOOLS = [pay, ask, dump, consult];

const agent = (...middleware) => lc.createAgent({ model: new Model(), tools: TOOLS, middleware });
const deep = (options) => createDeepAgent({ model: new Model(), tools: TOOLS, ...options });
const review = (interruptMode) => lc.humanInTheLoopMiddleware({ interruptOn: { pay: true }, interruptMode });
const short = () => ({ model: new Model("the summary"), trigger: { messages: 7 }, keep: { messages: 2 } });

// A hand-written graph that only shares its names with the stock agent.
const lookalike = (name) =>
  new StateGraph(MessagesAnnotation)
    .addNode(name, async ({ messages }) => ({ messages: [await new Model().invoke(messages)] }))
    .addNode("tools", new ToolNode(TOOLS))
    .addEdge(START, name)
    .addConditionalEdges(name, toolsCondition, ["tools", END])
    .addEdge("tools", name);

const AGENTS = {
  plain: () => agent(),
  react_v1: () => createReactAgent({ llm: new Model(), tools: TOOLS, version: "v1" }),
  react_v2: () => createReactAgent({ llm: new Model(), tools: TOOLS, version: "v2" }),
  react_trimmed: () =>
    createReactAgent({ llm: new Model(), tools: TOOLS, preModelHook: ({ messages }) => ({ llmInputMessages: messages.slice(-1) }) }),
  review: () => agent(review()),
  review_each: () => agent(review("per_call")),
  review_first: () => agent(lc.todoListMiddleware(), review()),
  review_v1: () => lc.createAgent({ model: new Model(), tools: TOOLS, middleware: [review()], version: "v1" }),
  todos: () => agent(lc.todoListMiddleware()),
  summary: () => agent(lc.summarizationMiddleware(short())),
  tool_limit: () => agent(lc.toolCallLimitMiddleware({ toolName: "pay", threadLimit: 2 })),
  model_limit: () => agent(lc.modelCallLimitMiddleware({ threadLimit: 3 })),
  run_limit: () => agent(lc.modelCallLimitMiddleware({ runLimit: 2 })),
  deep: () => deep(),
  deep_review: () => deep({ interruptOn: { pay: true } }),
  deep_streamed: () => deep({ interruptOn: { pay: true } }),
  deep_fork: () => deep({ subagents: [{ name: "twin", description: "twin", mode: "fork" }] }),
  deep_memory: () => deep({ memory: ["/AGENTS.md"] }),
  deep_skills: () => deep({ skills: ["/skills/"] }),
  deep_async: () => deep({ subagents: [{ name: "far", description: "far", graphId: "far", url: "http://127.0.0.1:27999" }] }),
  routed: () => {
    const answer = { type: "choice", choice: "strong", probabilities: { strong: 0.75 }, confidence: 0.5 };
    const classifier = { invoke: async () => (turn.ran.push(["classify", {}]), { choices: { model_route: answer } }) };
    const choices = { weak: { model: new Model("weak"), criteria: "easy" }, strong: { model: new Model(), criteria: "hard" } };
    return agent(lc.modelRouterMiddleware({ choices, instructions: "route", classifier }));
  },
  deep_summary: () => {
    const sizes = { trigger: { type: "messages", value: 7 }, keep: { type: "messages", value: 2 } };
    return deep({ middleware: [createSummarizationMiddleware({ ...short(), ...sizes, backend: new StateBackend() })] });
  },
  wrapped: () => new StateGraph(MessagesAnnotation).addNode("model", agent(review()).graph).addEdge(START, "model").compile(),
  own_model: () => lookalike("model").compile(),
  own_model_request: () => lookalike("model_request").compile(),
};
const built = new Map();

function agentOn(saver, name) {
  if (!built.has(name)) built.set(name, AGENTS[name]());
  return Object.assign(built.get(name), { checkpointer: saver });
}

export const agentValue = async ({ saver, config, agent: name, key }) => (await agentOn(saver, name).getState(config)).values[key];

export async function agentAct({ saver, config, agent: name, act }) {
  const runnable = agentOn(saver, name);
  const graph = runnable.graph ?? runnable;
  const asked = async () => (await graph.getState(config)).tasks.flatMap((task) => (task.result ? [] : task.interrupts));
  const before = await asked();
  turn = { asked: before.map(({ value }) => value), ran: [], seen: [], replies: act.replies, failed: false };
  let input = act.say ? { messages: [{ role: "user", content: act.say }] } : null;
  if (act.files) {
    const times = { created_at: "2026-01-01T00:00:00Z", modified_at: "2026-01-01T00:00:00Z" };
    input.files = Object.fromEntries(Object.entries(act.files).map(([path, content]) => [path, { content, mimeType: "text/plain", ...times }]));
  }
  if (act.state) Object.assign(input, act.state);
  if (act.answers) input = new Command({ resume: Object.fromEntries(before.map(({ id }, index) => [id, act.answers[index]])) });
  if (act.decisions) {
    const decisions = act.decisions.map(({ edited_action, ...rest }) => (edited_action ? { ...rest, editedAction: edited_action } : rest));
    input = new Command({ resume: { decisions } });
  }
  try {
    const interruptBefore = act.stop_before?.js && [act.stop_before.js];
    await runnable.invoke(input, { ...config, interruptBefore, durability: act.durability, recursionLimit: 100 });
  } catch (thrown) {
    if (!thrown.message.includes("the model failed")) throw thrown;
    turn.failed = true;
  }
  const { values } = await graph.getState(config);
  const files = Object.fromEntries(Object.entries(values.files ?? {}).map(([path, { content }]) => [path, content]));
  return { ...turn, todos: values.todos ?? [], files };
}
