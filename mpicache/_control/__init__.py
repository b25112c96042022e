"""How ranks agree, and what happens when one is stuck or makes another call."""
