"""The methods: each a set of options that composes a prior, its inference and its learning."""
