"""What mpicache records about itself: counters, the flight recorder and the statistics files."""
