"""Tables, ragged tasks and their chunks."""
