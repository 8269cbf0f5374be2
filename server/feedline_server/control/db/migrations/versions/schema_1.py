"""Versions, their contents and workers. A migration never changes once it is released: add another."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "versions",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("pipeline", sa.String, nullable=False, index=True),
        sa.Column("created", sa.Float, nullable=False),
        sa.Column("fingerprint", sa.String, nullable=False),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("status", sa.String, nullable=False, index=True),
        sa.Column("outcome", sa.JSON, nullable=False),
        sa.Column("withdrawn", sa.Float),
        sa.Column("same_as", sa.String),
        sa.Column("snapshot_digest", sa.String),
        sa.Column("lister", sa.String),
        sa.Column("lease_ends", sa.Float, nullable=False),
        sa.Column("listed", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "contents",
        sa.Column("version", sa.String, sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("graph", sa.JSON, nullable=False),
        sa.Column("snapshot", sa.LargeBinary),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("seen", sa.Float, nullable=False),
        sa.Column("status", sa.JSON, nullable=False),
    )
