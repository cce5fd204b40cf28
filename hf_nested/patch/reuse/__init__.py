"""Keys that lie elsewhere: in a `NestedCache`, or in a prefix that is computed once."""
