"""The keys of a run: their types, rules and roles, and composing them from YAML and a command line."""
