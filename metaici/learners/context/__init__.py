"""The default learner: related plants differ in a few numbers."""
