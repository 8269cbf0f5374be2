"""The samples that have killed a process or hung a decoder."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "suspects",
        sa.Column("version", sa.String, sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("sample", sa.BigInteger, primary_key=True, autoincrement=False),
    )
