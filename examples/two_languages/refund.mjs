// The graph of refund.py, with the same node and channel names, on the stock saver.
import { Annotation, Command, START, StateGraph, interrupt } from "@langchain/langgraph";
import { SqliteSaver } from "@langchain/langgraph-checkpoint-sqlite";

const Refund = Annotation.Root({
  prices: Annotation(),
  total: Annotation(),
  approver: Annotation(),
  outcome: Annotation(),
});

const graph = new StateGraph(Refund)
  .addSequence({
    add_up({ prices }) {
      console.log("[js] adding up the order");
      return { total: prices.reduce((sum, price) => sum + price, 0) };
    },
    review: ({ total }) => ({ approver: interrupt(`Who approves ${total} EUR?`) }),
    pay: ({ total, approver }) => ({
      outcome: `${total} EUR to ${interrupt("Which account?")}, approved by ${approver}`,
    }),
  })
  .addEdge(START, "add_up")
  .compile({ checkpointer: SqliteSaver.fromConnString(process.argv[2]) });

const thread = { configurable: { thread_id: "order-1042" } };
const { tasks } = await graph.getState(thread);
console.log("[js] answering:", tasks[0].interrupts[0].value);
const paused = await graph.invoke(new Command({ resume: "the support desk" }), thread);
console.log("[js] paused:", paused.__interrupt__[0].value);
