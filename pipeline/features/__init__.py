"""Field kinds, the schema, the encoder from raw values to (id, value), and encoded records."""
