"""Everything that relies on torch's private names or on how its tools work inside."""
