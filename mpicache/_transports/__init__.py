"""Moving and combining bytes between ranks, and choosing how. docs/architecture.md defines the terms."""
