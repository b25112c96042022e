"""The process: its log, its threads, and the order in which it shuts down."""
