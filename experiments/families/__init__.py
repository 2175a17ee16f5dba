"""Tables whose tasks differ in ways that can be learned."""
