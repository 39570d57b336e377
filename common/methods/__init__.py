"""The protocol that a method follows, and the methods that a real federation can use."""
