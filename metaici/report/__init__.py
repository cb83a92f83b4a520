"""One HTML page that says what a model can be trusted for, and shows the evidence."""
