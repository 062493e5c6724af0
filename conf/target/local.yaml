kind: local # every rank holds a draft's whole target
