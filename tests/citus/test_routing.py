"""Citus sends each statement on one thread to one shard."""

from tests.support.routing import plans, plans_for_one_thread


def not_one_task(explained):
    """A plan that stages rows on the coordinator, or has parts, starts otherwise or has more counts."""

    def is_one_task(lines):
        counts = [line.strip() for line in lines if "Task Count" in line]
        return lines[0].startswith("Custom Scan (Citus Adaptive)") and counts == ["Task Count: 1"]

    return [text for text, lines in explained.items() if not is_one_task(lines)]


def test_each_statement_on_one_thread_is_one_task(database, layout, tally):
    explained = plans_for_one_thread(database, layout)
    assert not_one_task(explained) == []
    tally["statements on one thread that are one task"] += len(explained)
    assert not_one_task(plans(database, {"SELECT * FROM checkpoints WHERE checkpoint_id = $1": ["1"]}))
