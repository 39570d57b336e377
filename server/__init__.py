"""The coordinator: stages, aggregation, prototypes, references and releases."""
