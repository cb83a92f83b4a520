"""One reader for each file format. Each returns the columns of the file as a `Table`."""
