"""What tells versions of the same data apart, and what the ranks of a job have asked for."""

import time

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("versions", sa.Column("listing_key", sa.String))
    op.add_column("versions", sa.Column("data_key", sa.String))
    op.add_column("versions", sa.Column("summed", sa.JSON))
    op.add_column("versions", sa.Column("follows", sa.String))
    op.add_column("versions", sa.Column("digest", sa.String))
    op.add_column("versions", sa.Column("upgraded", sa.Float))
    op.create_index("ix_versions_listing_key", "versions", ["listing_key"])
    op.execute(sa.text("UPDATE versions SET upgraded = :now").bindparams(now=time.time()))
    op.create_table(
        "claims",
        sa.Column("job", sa.String, nullable=False),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("turn", sa.Integer, nullable=False),
        sa.Column("member", sa.String, nullable=False),
        sa.Column("process", sa.String, nullable=False),
        sa.Column("made", sa.Float, nullable=False, index=True),
        sa.Column("terms", sa.JSON, nullable=False),
    )
    op.create_index("ix_claims_job", "claims", ["job", "turn"])
    op.create_index("ix_claims_turn", "claims", ["subject", "turn", "made"])
    op.create_index("ix_claims_member", "claims", ["subject", "member"])
