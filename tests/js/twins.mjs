// Graphs that twins.py builds too, node for node. Each records its nodes in RAN as they start.
import { AIMessage, RemoveMessage, ToolMessage } from "@langchain/core/messages";
import {
  Annotation, DeltaChannel, MessagesAnnotation, Overwrite, START, Send, StateGraph,
  entrypoint, getConfig, interrupt, task,
} from "@langchain/langgraph";

export const RAN = [];

const State = Annotation.Root({
  log: Annotation({ reducer: (items, more) => items.concat(more), default: () => [] }),
  note: Annotation(),
});
const DeltaState = Annotation.Root({
  log: () => new DeltaChannel((items, batches) => items.concat(...batches), { snapshotFrequency: 5 }),
  note: Annotation(),
});

function started(name) {
  RAN.push(name);
  if (getConfig().configurable.fail?.includes(name)) {
    // The delay lets sibling tasks finish, which a failure would otherwise cancel.
    const error = Object.assign(new Error(`${name} failed`), { name: "ValueError" });
    return new Promise((_, reject) => setTimeout(reject, 30, error));
  }
}

const range = (length) => [...Array(length).keys()];

const says = (name) => async () => {
  await started(name);
  return { log: [name] };
};

const asks = (name, times = 1) => async () => {
  await started(name);
  return { log: range(times).map((i) => `${name}=${interrupt({ ask: `${name}${i}` })}`) };
};

function build(nodes, edges, state = State, options = {}) {
  const builder = new StateGraph(state);
  for (const [name, node] of Object.entries(nodes)) builder.addNode(name, node, options[name]);
  for (const [start, end] of edges) {
    if (typeof end === "function") builder.addConditionalEdges(start, end);
    else builder.addEdge(start, end);
  }
  return builder;
}

function chain(nodes) {
  const names = Object.keys(nodes);
  return build(nodes, names.map((name, i) => [names[i - 1] ?? START, name]));
}

const inner = (times = 1) => chain({ before: says("before"), ask: asks("ask", times), after: says("after") });

function chat() {
  function model({ messages }) {
    started("model");
    const turn = messages.length;
    if (messages.at(-1).type === "tool") {
      const reply = new AIMessage({
        content: [{ type: "text", text: "Sunny ☀" }],
        id: `a${turn}`,
        usage_metadata: { input_tokens: 3, output_tokens: 4, total_tokens: 7 },
      });
      return { messages: turn === 7 ? [reply, new RemoveMessage({ id: "u1" })] : [reply] };
    }
    const call = { id: `c${turn}`, name: "weather", args: { city: "Zürich", days: [1, 2.5, null] } };
    return { messages: [new AIMessage({ content: "", id: `a${turn}`, tool_calls: [call] })] };
  }
  function tools({ messages }) {
    started("tools");
    const callId = messages.at(-1).tool_calls[0].id;
    const content = interrupt("may I?");
    return { messages: [new ToolMessage({ content, id: `t${callId}`, tool_call_id: callId, artifact: { lc: 7 } })] };
  }
  const route = ({ messages }) => (messages.at(-1).tool_calls.length ? "tools" : "__end__");
  return build({ model, tools }, [[START, "model"], ["model", route], ["tools", "model"]], MessagesAnnotation);
}

function parallel() {
  const nodes = { left: asks("left"), right: asks("right", 2), done: says("done"), end: says("end") };
  const starts = ["left", "right", "done"];
  return build(nodes, [...starts.map((name) => [START, name]), [starts, "end"]]);
}

function fanOut(work) {
  const sends = () => range(3).map((note) => new Send("work", { note }));
  return build({ plan: says("plan"), work, end: says("end") }, [[START, "plan"], ["plan", sends], ["work", "end"]]);
}

function sendSubgraph() {
  const ask = ({ note }) => (note === 1 ? says : asks)(`ask${note}`)();
  const subgraph = chain({ before: says("before"), ask }).compile();
  return fanOut(async (state) => ({ log: (await subgraph.invoke(state)).log }));
}

function nested() {
  const middle = chain({ enter: says("enter"), deep: inner().compile(), again: asks("again") }).compile();
  return chain({ first: says("first"), sub: middle, last: says("last") });
}

function calledTwice() {
  const called = inner().compile();
  const logOf = async (first) => (await called.invoke({ log: [first] })).log;
  return chain({ both: async () => ({ log: [...(await logOf("1")), ...(await logOf("2"))] }) });
}

function join(end = asks("end"), defer = false, lastEdge = [["wait", "a"], "end"]) {
  const nodes = { a: says("a"), b: says("b"), wait: asks("wait"), end };
  return build(nodes, [[START, "a"], [START, "b"], ["b", "wait"], lastEdge], State, { end: { defer } });
}

function unwrittenJoin() {
  const route = ({ note }) => (note === "never" ? ["x", "y"] : "__end__");
  const nodes = { x: says("x"), y: says("y"), sub: inner(2).compile() };
  return build(nodes, [[START, "sub"], ["sub", route], [["x", "y"], "sub"]]);
}

function delta(writers = 1) {
  const names = range(writers).map((number) => `w${number}`);
  function reset({ note }) {
    started("reset");
    return { log: note === "reset" ? new Overwrite(["fresh"]) : ["kept"] };
  }
  const nodes = { reset, ...Object.fromEntries(names.map((name) => [name, says(name)])), ask: asks("ask") };
  return build(nodes, [[START, "reset"], ...names.map((name) => ["reset", name]), [names, "ask"]], DeltaState);
}

function handled() {
  const options = { risky: { errorHandler: says("handler") } };
  return build({ risky: says("risky"), ask: asks("ask") }, [[START, "risky"], [START, "ask"]], State, options);
}

const double = task("double", (number) => {
  started(`double${number}`);
  return number * 2;
});

const confirm = task("confirm", async (number) => {
  started("confirm");
  return [await double(number), interrupt("sure?")];
});

const functional = (checkpointer) =>
  entrypoint({ name: "workflow", checkpointer }, async () => {
    started("workflow");
    const first = [await double(1), await double(2)];
    return { log: [first, interrupt("go on?"), await confirm(5)] };
  });

function taskSubgraph() {
  const called = inner().compile();
  const delegate = task("delegate", async () => (await called.invoke({ log: [] })).log);
  return chain({ outer: async () => ({ log: [await double(1), ...(await delegate())] }) });
}

const BUILDERS = {
  defaults: () => {
    const state = Annotation.Root({ limit: Annotation({ reducer: (_, last) => last, default: () => 250 }), paid: Annotation() });
    return build({ ask: () => ({ paid: interrupt("ask") }), again: () => ({}) }, [[START, "ask"], ["ask", "again"]], state);
  },
  task_subgraph: taskSubgraph,
  unwritten_inside: () => chain({ outer: unwrittenJoin().compile() }),
  delta_subgraph: () => chain({ sub: delta(3).compile() }),
  chat,
  single: inner,
  repeated: () => inner(3),
  parallel,
  static: () => chain({ a: says("a"), b: says("b"), c: says("c") }),
  send: () => fanOut(({ note }) => says(`work${note}`)()),
  send_subgraph: sendSubgraph,
  subgraph: () => chain({ first: says("first"), sub: inner(2).compile(), last: says("last") }),
  nested,
  called_twice: calledTwice,
  remembering: () => chain({ first: says("first"), sub: inner().compile({ checkpointer: true }) }),
  join,
  join_subgraph: () => join(inner().compile()),
  deferred_join: () => join(undefined, true),
  deferred_node: () => join(undefined, true, ["a", "end"]),
  unwritten_join: unwrittenJoin,
  delta,
  delta_parallel: () => delta(4),
  handled,
};

export function compiled(name, checkpointer) {
  if (name === "functional") return functional(checkpointer);
  return BUILDERS[name]().compile({ checkpointer, interruptBefore: name === "static" ? ["b", "c"] : undefined });
}
