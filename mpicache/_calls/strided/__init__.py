"""Data at regular strides: the layouts of derived datatypes, and buffer specs for views."""
