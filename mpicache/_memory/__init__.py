"""The bucket cache, and the arenas and scopes that share its limit. Nothing here knows of MPI."""
