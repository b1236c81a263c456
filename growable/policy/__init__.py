"""The YAML policy: its schema, parser, writer and file watcher, and the planner that turns it into edits."""
