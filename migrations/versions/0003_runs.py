"""The claims that keep a thread to one run at a time."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    found = op.get_context().opts["found"]
    if "compat_runs" not in found.columns:
        op.create_table(
            "compat_runs",
            *(sa.Column(name, sa.Text, primary_key=True) for name in ("thread_id", "slot")),
            *(sa.Column(name, sa.Text, nullable=False) for name in ("token", "kind", "state", "since")),
            *(sa.Column(name, sa.Text) for name in ("request_key", "metadata")),
            *(sa.Column(name, sa.Double, nullable=False) for name in ("expires_at", "yields_at")),
            schema=found.tables.schema,
        )
