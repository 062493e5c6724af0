_target_: parts.Shortest
place: -1
