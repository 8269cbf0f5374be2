"""The registry's database: SQLite or PostgreSQL, and its migrations."""
