"""Code that is uploaded with a pipeline."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "code",
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "code_uses",
        sa.Column("digest", sa.String, nullable=False, index=True),
        sa.Column("version", sa.String, sa.ForeignKey("versions.id", ondelete="CASCADE"), index=True),
        sa.Column("until", sa.Float, index=True),
    )
