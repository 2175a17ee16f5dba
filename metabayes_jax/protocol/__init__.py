"""Released import paths for subclasses of `Method`."""
