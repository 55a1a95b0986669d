"""LangGraph's own conformance suite, with its optional capabilities."""

from langgraph.checkpoint.conformance import checkpointer_test, validate

from langgraph_compat import SQLSaver


async def test_all_81_cases_pass(kind, layout, make_database):
    @checkpointer_test(name=f"{kind}-{layout}")
    async def new_saver():
        async with SQLSaver(make_database(kind), layout=layout) as saver:
            yield saver

    results = (await validate(new_saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81
