_target_: parts.Scored
name: scored
fault: none
