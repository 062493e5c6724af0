_target_: parts.Bigram
name: bigram
fault: none
