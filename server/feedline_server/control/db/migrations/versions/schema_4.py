"""Each name's last refused registration, the size of each graph, and when each version was last in use."""

import time

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "refusals",
        sa.Column("pipeline", sa.String, primary_key=True),
        sa.Column("made", sa.Float, nullable=False),
        sa.Column("refusal", sa.JSON, nullable=False),
    )
    op.add_column("versions", sa.Column("graph_bytes", sa.BigInteger))
    op.execute(
        "UPDATE versions SET graph_bytes = (SELECT length(CAST(graph AS TEXT)) FROM contents WHERE version = id)"
    )
    op.create_table(
        "uses",
        sa.Column("version", sa.String, primary_key=True),
        sa.Column("used", sa.Float, nullable=False),
        sa.Column("clock", sa.Float, nullable=False),
    )
    op.create_table(
        "clock", sa.Column("seconds", sa.Float, nullable=False), sa.Column("moved", sa.Float, nullable=False)
    )
    now = time.time()
    op.execute(sa.text("INSERT INTO clock VALUES (0, :now)").bindparams(now=now))
    # Any stored version may be in use right now.
    op.execute(sa.text("INSERT INTO uses SELECT id, :now, 0 FROM versions").bindparams(now=now))
