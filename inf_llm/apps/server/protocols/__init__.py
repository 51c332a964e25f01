"""Each protocol is a translation: to one kind of request, and from one stream of events."""
