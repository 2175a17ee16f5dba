"""A package, so that spawned processes can import the tests that start them."""
