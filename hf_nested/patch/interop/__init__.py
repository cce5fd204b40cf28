"""Other code in and around a model: the compiler, training libraries and sharding."""
