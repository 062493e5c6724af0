# A fixed number of examples per step: loader.batch_size, whose default depends on the loss.
unit: examples
tokens: null
