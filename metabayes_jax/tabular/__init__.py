"""Ready models for tables: their families and the encoding of their columns."""
