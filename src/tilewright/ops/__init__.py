"""One folder per op family. docs/architecture.md names the files that each one has."""
