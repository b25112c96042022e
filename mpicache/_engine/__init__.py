"""Running calls: choosing a transport, the cache of calls, requests and their progress, and set-up."""
