"""From a conversation to the ids that a backbone reads, in such a way that users' text stays text."""
