// The agent of refund.py, from the stock packages and on the stock saver.
import { FakeListChatModel } from "@langchain/core/utils/testing";
import { Command } from "@langchain/langgraph";
import { SqliteSaver } from "@langchain/langgraph-checkpoint-sqlite";
import { createAgent, humanInTheLoopMiddleware, tool } from "langchain";
import { z } from "zod";

const refund = tool(
  ({ amount }) => {
    console.log(`[js] refunding ${amount} EUR`);
    return `${amount} EUR refunded`;
  },
  { name: "refund", description: "Refund an amount in EUR.", schema: z.object({ amount: z.number() }) },
);

const agent = createAgent({
  model: new FakeListChatModel({ responses: ["It is on its way."] }),
  tools: [refund],
  middleware: [humanInTheLoopMiddleware({ interruptOn: { refund: true } })],
  checkpointer: SqliteSaver.fromConnString(process.argv[2]),
});

const thread = { configurable: { thread_id: "order-1042" } };
const { tasks } = await agent.graph.getState(thread);
console.log("[js] reviewing:", JSON.stringify(tasks[0].interrupts[0].value.actionRequests[0].args));
const edit = { type: "edit", editedAction: { name: "refund", args: { amount: 30 } } };
await agent.invoke(new Command({ resume: { decisions: [edit] } }), thread);
