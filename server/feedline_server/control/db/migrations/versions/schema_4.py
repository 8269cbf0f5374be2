"""Each name's last refused registration, and when each version was last in use."""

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
    op.add_column("versions", sa.Column("used", sa.Float))
    # Nothing says that a stored version is not in use right now.
    op.execute(sa.text("UPDATE versions SET used = :now").bindparams(now=time.time()))
