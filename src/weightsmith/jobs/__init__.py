"""One module for each verb. A job is a function that returns a report."""
