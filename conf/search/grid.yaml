kind: grid # with -m, one job for each combination of the values
