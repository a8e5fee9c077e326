"""File jobs: a table in, the same table with scores out, in bounded memory and resumable."""
