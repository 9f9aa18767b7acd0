"""What people see of each report: one module for each verb, named as its job is."""
