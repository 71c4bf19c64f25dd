"""Reading rows from the files and data sets that people keep their problems in."""
