"""The schema, the encoder from raw value to (id, value), and the records that hold them."""
