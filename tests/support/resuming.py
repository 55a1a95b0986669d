"""Resuming the threads of a golden database."""

from fixtures.python.scenarios import SCENARIOS, plain, thread


def resuming(saver, name):
    graph = SCENARIOS[name].build(saver)
    paused = plain(graph.get_state(thread(name)).values)
    resumed = plain(SCENARIOS[name].resume(graph, thread(name)))
    return paused, resumed, plain(graph.get_state(thread(name)).values)
