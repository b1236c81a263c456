"""One reader for each table format. `table_reader` combines the `TablePart`s that they return."""
