"""Input beyond these is refused."""

RECORD_BYTES = 1 << 20
FIELDS = 1000
VALUES_PER_CELL = 10_000
VECTOR_LENGTH = 8192
SLOTS = 4096
TABLE_ROWS = 2**31 - 1
MAX_GRADE = 31  # of a label whose gain is 2^label - 1
