// Runs the twin graphs on the stock savers. Reads one JSON request per line and answers each with one line.
import { createInterface } from "node:readline";
import * as messages from "@langchain/core/messages";
import { Command, MemorySaver, Send, emptyCheckpoint } from "@langchain/langgraph";
import { PostgresSaver } from "@langchain/langgraph-checkpoint-postgres";
import { SqliteSaver } from "@langchain/langgraph-checkpoint-sqlite";
import { RAN, compiled } from "./twins.mjs";

const savers = new Map([["memory", new MemorySaver()]]);

async function saverFor(target) {
  if (!savers.has(target)) {
    const saver = (target.startsWith("postgres") ? PostgresSaver : SqliteSaver).fromConnString(target);
    // A connection that is still closing when its database is dropped would otherwise end the process.
    saver.pool?.on("error", () => {});
    await saver.setup();
    savers.set(target, saver);
  }
  return savers.get(target);
}

function plain(value) {
  if (messages.BaseMessage.isInstance(value)) {
    const { type, id, content, tool_call_id = null, artifact = null, usage_metadata = null } = value;
    const calls = (value.tool_calls ?? []).map((call) => [call.id, call.name, call.args]);
    return { type, id, content, calls, tool_call_id, artifact, usage_metadata };
  }
  if (Array.isArray(value)) return value.map(plain);
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, plain(item)]));
}

const seen = (state) => ({
  values: plain(state.values) ?? null,
  next: state.next,
  tasks: state.tasks.map((task) => ({
    name: task.name,
    asks: task.interrupts.map(({ value }) => value),
    failed: task.error !== undefined,
    inside: task.state?.tasks ? seen(task.state) : null,
  })),
});

async function history(graph, config) {
  const states = [];
  for await (const state of graph.getStateHistory(config)) states.push(state);
  return states;
}

const interruptsOf = (state) => state.tasks.flatMap((task) => task.interrupts);

async function perform(graph, config, act) {
  if (act.back_to) config = (await history(graph, config)).findLast((state) => state.next[0] === act.back_to).config;
  if (act.update) config = await graph.updateState(config, act.update, act.as_node);
  if (act.updates) await graph.bulkUpdateState(config, [{ updates: act.updates.map(([values, asNode]) => ({ values, asNode })) }]);
  let input = act.input ?? null;
  if (act.command) {
    const { sends, ...command } = act.command;
    input = new Command(sends ? { goto: sends.map(([node, args]) => new Send(node, args)) } : command);
  }
  if (act.answers) {
    const asked = interruptsOf(await graph.getState(config)).filter(({ value }) => value.ask in act.answers);
    input = new Command({ resume: Object.fromEntries(asked.map(({ id, value }) => [id, act.answers[value.ask]])) });
  }
  if (act.stay) return;
  const configurable = { ...config.configurable, fail: act.fail };
  if (!act.back_to) delete configurable.checkpoint_id;
  await graph.invoke(input, { configurable, durability: act.durability });
}

const REQUESTS = {
  async act({ graph, config, act }) {
    RAN.length = 0;
    let error = null;
    try {
      await perform(graph, config, act);
    } catch (thrown) {
      if (thrown.name !== "ValueError") throw thrown;
      error = thrown.message;
    }
    return { ran: RAN.toSorted(), error };
  },
  // Loaded on first use, since the agents' packages take a second to import.
  agent_act: async (request) => (await import("./agents.mjs")).agentAct(request),
  agent_value: async (request) => (await import("./agents.mjs")).agentValue(request),
  state: async ({ graph, config }) => seen(await graph.getState(config, { subgraphs: true })),
  history: async ({ graph, config }) => (await history(graph, config)).map(({ values }) => plain(values) ?? null),
  interrupt_ids: async ({ graph, config }) => interruptsOf(await graph.getState(config)).map(({ id }) => id),
  // `source` is the test's own JS expression: a value to store, or a question about the stored one.
  async store({ saver, config, source }) {
    const value = new Function("messages", `return ${source}`)(messages);
    const versions = { note: saver.getNextVersion() };
    const checkpoint = { ...emptyCheckpoint(), channel_values: { note: value }, channel_versions: versions };
    await saver.put(config, checkpoint, { source: "update", step: 0, parents: {} }, versions);
  },
  async inspect({ saver, config, source }) {
    const { checkpoint } = await saver.getTuple(config);
    return new Function("note", `return ${source}`)(checkpoint.channel_values.note);
  },
  async serialize({ saver, source }) {
    const [, bytes] = await saver.serde.dumpsTyped(new Function("messages", `return ${source}`)(messages));
    return new TextDecoder().decode(bytes);
  },
  async reserialize({ saver, text, source }) {
    const note = await saver.serde.loadsTyped("json", text);
    const [, bytes] = await saver.serde.dumpsTyped([note]);
    return [new TextDecoder().decode(bytes).slice(1, -1), new Function("note", `return ${source}`)(note)];
  },
  async close({ saver, target }) {
    savers.delete(target);
    await (saver.end?.() ?? saver.db?.close());
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  let answer;
  try {
    const saver = await saverFor(request.target);
    const graph = request.graph && compiled(request.graph, saver);
    const config = { configurable: { thread_id: request.thread } };
    answer = { result: (await REQUESTS[request.do]({ ...request, saver, graph, config })) ?? null };
  } catch (error) {
    answer = { failure: error.stack ?? String(error) };
  }
  console.log(JSON.stringify(answer));
}
process.exit(0);
