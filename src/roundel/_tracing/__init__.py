"""Records operations for the timeline and for profilers, and reads a timeline."""
