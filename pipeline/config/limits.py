"""Size limits. Larger input is rejected with a clear error before it exhausts memory."""

RECORD_BYTES = 1 << 20  # one record of a text file; also bounds the search for a closing quote
FIELDS = 1000  # fields in a model; the number of field pairs grows quadratically
VALUES_PER_CELL = 10_000  # values in one cell of a multi-valued field
VECTOR_LENGTH = 8192  # the length of a dense vector field
SLOTS = 4096  # slots per example, which set the width of a batch
TABLE_ROWS = 2**31 - 1  # embedding rows, which are indexed by int32
MAX_GRADE = 31  # the highest relevance label, since its gain is 2^label - 1
