"""Each method's default settings for each data set, with one module per family of methods."""
